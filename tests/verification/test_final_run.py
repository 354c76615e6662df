"""Before anything is written, the finished graph is run in its own types."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import command, fixture, folder_fixture, require, require_modules
from support.decoder import webgpu_device
from support.edits import add_input, add_node
from support.synthetic import build

import gqa_fuser
from gqa_fuser import Options, VerificationError, pipeline
from gqa_fuser.ir.passes import Pass
from gqa_fuser.report import FinalRun
from gqa_fuser.runtime.session import CPU, INSTALLED, WEBGPU, can_start
from gqa_fuser.verification import reduced_model


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def cast(source, result, to):
    return helper.make_node("Cast", [source], [result], to=to)


# Each gives the logits from the tensor "true".
FAULTS = {
    "a type that the provider has no kernel for": [
        cast("true", "narrow", TensorProto.BFLOAT16),
        helper.make_node("Floor", ["narrow"], ["floored"]),
        cast("floored", "logits", TensorProto.FLOAT),
    ],
    "types that do not fit together": [
        cast("true", "narrow", TensorProto.FLOAT16),
        helper.make_node("Add", ["true", "narrow"], ["logits"]),
    ],
    "a node that takes the prompt, and not the step": [
        constant("second", [1]),
        helper.make_node("Gather", ["true", "second"], ["row"], axis=1),
        helper.make_node("Max", ["true", "row"], ["logits"]),
    ],
    "NaN": [constant("negative", np.float32(-1)), helper.make_node("Pow", ["negative", "true"], ["logits"])],
}


def with_fault(monkeypatch, name):
    """A last pass, after every comparison, that spoils the logits."""

    class Spoiling(Pass):
        def run(self):
            model = self.decoder.model.copy()
            for node in model.proto.graph.node:
                node.output[:] = ["true" if each == "logits" else each for each in node.output]
            model.proto.graph.node.extend(FAULTS[name])
            return self.decoder.rewritten_as(model)

    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, Spoiling))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_does_not_run_is_not_written(fault, monkeypatch, tmp_path):
    with_fault(monkeypatch, fault)
    with pytest.raises(VerificationError, match=r"does not (run|load)"):
        gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", list(FAULTS)[1:])
def test_a_stand_in_for_the_target_excuses_only_its_own_missing_kernels(fault, monkeypatch):
    with_fault(monkeypatch, fault)
    with pytest.raises(VerificationError, match=r"does not (run|load)"):
        gqa_fuser.fuse(fixture("optimum-llama"), options=Options(target="portable"))


@pytest.mark.parametrize(("weights", "most_when_narrow"), [("narrow", 2**27), ("staged", 0)])
@pytest.mark.parametrize("layout", [None, "genai"])
def test_a_large_model_runs_in_little_memory(weights, most_when_narrow, layout, monkeypatch, tmp_path):
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", 0)
    monkeypatch.setattr(reduced_model, "_MOST_WHEN_NARROW", most_when_narrow)
    options = Options(layout=layout)
    assert gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "a", options).report.final_run == FinalRun(CPU, weights)
    with_fault(monkeypatch, "a node that takes the prompt, and not the step")
    with pytest.raises(VerificationError, match="does not run on CPUExecutionProvider"):
        gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "b", options)


def test_the_summary_says_that_the_cpu_stood_in():
    report = gqa_fuser.fuse(fixture("optimum-qwen3"), options=Options(target="trt-rtx", precision="fp16")).report
    assert report.final_run == FinalRun(CPU) and "and run on the CPU only" in str(report)


def test_the_summary_says_that_no_provider_can_run_it(tmp_path):
    done = command("fuse", fixture("optimum-llama"), "-o", tmp_path, "--target", "trt-rtx", "--precision", "bf16")
    assert done.returncode == 0
    assert "Not run: no installed provider runs it in its own types." in done.stdout and "and run" not in done.stdout


def test_a_model_for_other_releases_is_not_run():
    options = Options(padding="right", ort_version="1.22" if INSTALLED >= (1, 24) else "1.24")  # for the window
    run = gqa_fuser.fuse(fixture("optimum-mistral"), options=options).report.final_run
    assert run.provider is None and "not for the installed onnxruntime" in run.reason


def test_values_that_the_input_rejects_too_are_no_fault():
    model = build()
    divisor = add_input(model, "divisor", TensorProto.INT64, [1])
    picked = add_node(model, "Gather", np.zeros(2, np.float32), add_node(model, "Sub", divisor, np.int64(5)))
    model.graph.output.append(helper.make_tensor_value_info(picked, TensorProto.FLOAT, None))
    run = gqa_fuser.fuse(model).report.final_run
    assert run.provider is None and "the input does not run on made-up values either" in run.reason


def test_each_graph_of_a_folder_is_run(tmp_path):
    source = folder_fixture("optimum-whisper")
    report = gqa_fuser.fuse(source, tmp_path, Options(precision="int8")).report
    assert [graph.report.final_run for graph in report.graphs] == [FinalRun(CPU)] * 4


def test_no_verify_leaves_the_run_out(monkeypatch):
    with_fault(monkeypatch, "NaN")
    result = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(verify=False))
    assert result.report.final_run is None and isinstance(result.model, onnx.ModelProto)


@pytest.mark.xdist_group("webgpu")
def test_an_installed_provider_runs_its_own_target():
    require_modules("onnxruntime_ep_webgpu")
    require(can_start(WEBGPU) and webgpu_device(), "a WebGPU adapter")
    report = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(target="webgpu", precision="fp16")).report
    assert report.final_run == FinalRun(WEBGPU) and "and run on WebGpu" in str(report)
