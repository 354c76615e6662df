"""Ask onnxruntime-web, in Chromium. It does not list its kernels, so each that Python's build has is tried on it."""

import base64
import os
import re
import subprocess
import tarfile
from dataclasses import dataclass

from onnx import TensorProto, helper
from support.browser import Browser, WebError

from gqa_fuser.runtime.operators import ANY
from tools.operator_table.probes import OPSET, model_of
from tools.operator_table.registrations import OLDEST_OPSET, deciding_slots, formals, tensor_types

PINNED = "1.31.0-dev.20260914-8d85527a0"  # the build that transformers.js 4.3.2 comes with
ABSENT = re.compile("Could not find an implementation|Failed to find kernel|Provider type for|fallback to CPU EP has")
# For attributes that a schema requires. A kernel is looked for before their values are read.
SOME_VALUE = {"INT": 1, "INTS": [1], "FLOAT": 1.0, "FLOATS": [1.0], "STRING": "i"}
USUAL_TYPES = ("int64", "float", "int32", "uint8", "bool")


@dataclass(frozen=True)
class Web:
    """One of the table's providers: wasm, webgpu or jsep. The first two are those of ort.webgpu.min.js."""

    provider: str
    version: str = PINNED

    def loads(self, models):
        """For each model, false if the provider has no kernel for its node."""
        strict = {"extra": {"session": {"disable_cpu_ep_fallback": "1"}}} if self.provider != "wasm" else {}
        return [not ABSENT.search(each.get("error", "")) for each in self._ask(models, strict, runs=False)]

    def run(self, paths):
        return self._ask([path.read_bytes() for path in paths], {}, runs=True)

    def _ask(self, models, options, runs):
        script, backend = ("jsep", "webgpu") if self.provider == "jsep" else ("native", self.provider)
        options = options | {"executionProviders": [backend], "graphOptimizationLevel": "disabled"}
        outcomes = []
        with Browser(script, self.version) as browser:
            for model in models:
                try:
                    values = browser.call("probe", model=base64.b64encode(model).decode(), options=options, runs=runs)
                    outcomes.append({"values": values})
                except WebError as error:
                    outcomes.append({"error": str(error)})
                    if runs or "ERROR_CODE" not in str(error):  # after a C++ exception, the module may hang
                        browser.reload()
        return outcomes


def install(work):
    folder = work / "web" / PINNED
    os.environ["GQA_FUSER_ORT_WEB"] = str(folder.parent)
    if not (folder / "dist").is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        name = subprocess.check_output(["npm", "pack", "--silent", f"onnxruntime-web@{PINNED}"], cwd=folder, text=True)
        with tarfile.open(folder / name.strip()) as archive:
            archive.extractall(folder, filter="data")
        (folder / "package" / "dist").rename(folder / "dist")


def lone_node(entry, schemas):
    """A model of one node, for which only that entry's kernel will do. None if there is no simple way to make one."""
    schema = schemas.versions(entry.op)[entry.since]
    if not set(schema["required"].values()) <= SOME_VALUE.keys() or entry.type == ANY:
        return None
    allowed = dict(each.split("=") for each in entry.others) | {entry.slots: entry.type}
    inputs = []
    for slot, formal in formals(schema).items():
        if slot.startswith("i") and not formal["optional"]:
            listed = allowed.get(deciding_slots(schema, formal["kind"]))
            types = listed.split(",") if listed else tensor_types(formal["types"])
            name = next((each for each in (entry.type, *USUAL_TYPES) if each in types), types[0] if types else "float")
            inputs.append(helper.make_tensor_value_info(slot, TensorProto.DataType.Value(name.upper()), None))
        elif slot.startswith("i"):
            inputs.append(None)
    outputs = [f"o{at}" for at, formal in enumerate(schema["outputs"]) if not at or not formal["optional"]]
    domain, _, op = entry.op.rpartition(".")
    attributes = {name: SOME_VALUE[kind] for name, kind in schema["required"].items()}
    node = helper.make_node(op, [each.name if each else "" for each in inputs], outputs, domain=domain, **attributes)
    graph = helper.make_graph([node], "probe", filter(None, inputs), map(helper.make_empty_tensor_value_info, outputs))
    return model_of(graph, OPSET if domain else max(entry.since, OLDEST_OPSET))


def has_types(entry):
    """False if the kernel is only for floats of 8 or 4 bits. The builds lack those types, and fail in other words."""
    lists = [entry.type, *(each.partition("=")[2] for each in entry.others)]
    return all(any(not name.startswith(("float8", "float4")) for name in each.split(",")) for each in lists)


def present(web, candidates, schemas):
    """The entries that the provider has too. One that cannot be tried is taken to be there."""
    models = {entry: lone_node(entry, schemas) for entry in sorted(candidates)}
    tried = [entry for entry, model in models.items() if model]
    absent = {
        entry for entry, loads in zip(tried, web.loads([models[each] for each in tried]), strict=True) if not loads
    }
    return candidates - absent
