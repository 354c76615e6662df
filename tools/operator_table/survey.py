"""Ask one runtime, in a process that has only that one on its path. Prints a line of JSON for each answer.

survey.py registry PROVIDER           its kernels, and its schemas
survey.py run PROVIDER MODEL ...      each model's outputs, or its error
"""

import json
import sys

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as binding

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}


def formals(parameters):
    return [
        {
            "name": each.name,
            "kind": each.typeStr,
            "types": sorted(each.types),
            "optional": each.option.name == "Optional",
        }
        for each in parameters
    ]


def registry(provider):
    if provider == "webgpu":
        found = binding.get_registered_ep_kernel_defs(PROVIDERS[provider])
    else:
        found = [each for each in binding.get_all_opkernel_def() if each.provider == PROVIDERS[provider]]
    kernels = [[each.domain, each.op_name, *each.version_range, each.type_constraints] for each in found]
    schemas = [
        {
            "domain": each.domain,
            "name": each.name,
            "since": each.since_version,
            "inputs": formals(each.inputs),
            "outputs": formals(each.outputs),
            "required": {name: kind.type.name for name, kind in each.attributes.items() if kind.required},
        }
        for each in binding.get_all_operator_schema()
    ]
    return {"kernels": kernels, "schemas": schemas}


def outcome(provider, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # or the node would be folded
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    providers = [PROVIDERS[provider]]
    if provider == "webgpu":
        options.add_provider_for_devices([each for each in ort.get_ep_devices() if each.ep_name in providers][:1], {})
        providers = None
    try:
        session = ort.InferenceSession(path, options, providers=providers, enable_fallback=False)
        session.disable_fallback()
        results = session.run(None, {})
    except Exception as error:
        return {"error": str(error)}
    assert session.get_providers()[0] == PROVIDERS[provider]
    return {"values": [value for each in results for value in each.ravel().tolist()]}


def main(command, provider, *paths):
    ort.set_default_logger_severity(4)
    if provider == "webgpu":
        import onnxruntime_ep_webgpu as plugin

        ort.register_execution_provider_library(PROVIDERS[provider], plugin.get_library_path())
    answers = [registry(provider)] if command == "registry" else (outcome(provider, path) for path in paths)
    for answer in answers:
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
