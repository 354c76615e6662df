"""The Olive pass, alone and in a workflow."""

import json
import re

import onnx
import pytest
from support import fixture, gqa_nodes, having, op_counts, require_modules, verdicts
from support.consumers import genai_tokens
from support.recipes import Recipes, chapters

from gqa_fuser import GqaFuserError, UsageError

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture(autouse=True)
def _olive(monkeypatch):
    require_modules("olive")
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("OLIVE_DISABLE_TELEMETRY", "1")


def apply(name, folder, device="cpu", provider=None, **config):
    from olive.hardware import AcceleratorSpec
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict

    from gqa_fuser.integrations.olive import GqaFuser

    fuser = create_pass_from_dict(GqaFuser, config, True, AcceleratorSpec(device, provider))
    return fuser.run(ONNXModelHandler(fixture(name)), str(folder / "out"))


def test_the_documented_workflow(tmp_path):
    recipe = chapters()["Olive"]
    workflow = re.search(r"```json\n(.*?)```", recipe, re.DOTALL)[1]
    (tmp_path / "workflow.json").write_text(workflow.replace("export/model.onnx", str(fixture("optimum-llama"))))
    Recipes(tmp_path).run_text(recipe)
    output = tmp_path / json.loads(workflow)["output_dir"]
    counts = op_counts(onnx.load(output / "model.onnx"))
    assert (counts["GroupQueryAttention"], counts["Softmax"]) == (2, 0) and counts["MatMulNBits"] >= 10
    assert len(genai_tokens(output, [[5, 17, 33]], 4)[0]) == 4


@pytest.mark.parametrize(
    ("arguments", "target", "inputs"),
    [
        ({}, "cpu", 11),
        ({"device": "gpu", "provider": "CUDAExecutionProvider"}, "cuda", 9),
        ({"device": "gpu", "provider": "JsExecutionProvider"}, "webgpu-jsep", 7),
        ({"device": "gpu", "target": "webgpu", "padding": "right"}, "webgpu", 7),
    ],
)
def test_the_target_comes_from_the_accelerator(arguments, target, inputs, tmp_path):
    result = apply("optimum-llama-fp16", tmp_path, **arguments)
    model = onnx.load(result.model_path)
    assert json.loads(model.metadata_props[-1].value)["target"] == target
    assert {len(node.input) for node in gqa_nodes(model)} == {inputs}
    assert result.model_attributes["additional_files"] == [str(tmp_path / "out/config.json")]
    assert "single" in having("ok", verdicts("optimum-llama-fp16", result.model_path))


def test_the_pass_stops_unless_told_to_go_on(tmp_path):
    with pytest.raises(UsageError, match="names no execution provider"):
        apply("optimum-llama", tmp_path, device="gpu")
    with pytest.raises(GqaFuserError, match=r"(?s)head_size.*allow_unfused"):
        apply("optimum-llama-head12", tmp_path)
    with pytest.raises(GqaFuserError, match="silently ignores softcap"):
        apply("genai-gemma2", tmp_path, target="webgpu", allow_unfused=True)
    assert apply("optimum-bert", tmp_path, allow_unfused=True).model_path == str(fixture("optimum-bert"))
