"""Every later version reads, verifies and retargets the models that a release fused."""

from pathlib import Path

import pytest
from support import fixture, having, verdicts
from support.released import RELEASED
from support.round_trips import expected
from support.round_trips import verdicts as verdicts_on

import gqa_fuser
from gqa_fuser import Options

# The forms that the first release had: a growing cache and a 2-D mask, with any or right padding.
BASIC = [name for name in RELEASED if name.startswith(("ffd6c70", "8d31b4b-llama"))]
each_model = pytest.mark.parametrize("model", RELEASED.values(), ids=RELEASED)
each_basic_model = pytest.mark.parametrize("model", [RELEASED[name] for name in BASIC], ids=BASIC)


@each_model
def test_it_opens_with_the_inputs_that_it_was_written_with(model):
    report = gqa_fuser.inspect(model.path)
    assert len(report.layers) == len(model.report["layers"])
    assert bool(report.hazards) == (model.report["newest_onnxruntime"] is not None)
    written = {each["name"]: each["role"] for each in model.report.get("signature", ())}
    assert all(each.role == written.get(each.name, each.role) for each in report.signature)


@each_basic_model
def test_it_is_read_as_it_was_written(model):
    options = model.options | {"max_positions": model.report["max_positions"]}
    report = gqa_fuser.inspect(model.path, Options(**options)).to_dict()
    assert report["ok"]
    listed = {each["code"]: each["enforced"] for each in report["restrictions"]}
    assert listed.keys() >= {each["code"] for each in model.report["restrictions"] if each["enforced"]}
    assert all(listed.values()) or model.options.get("guard") is False  # it is written again, for any caller
    for layer, written in zip(report["layers"], model.report["layers"], strict=True):
        assert {key: layer["form"][key] for key in written["form"]} == written["form"]
        assert {key: layer["attention"][key] for key in written["attention"]} == pytest.approx(written["attention"])


@each_model
def test_it_is_verified(model):
    lossy = {"lossy": True, "max_divergence": 0.01} if "kv_cache" in model.options else {}
    report = gqa_fuser.verify(fixture(model.original), model.path, **lossy)
    # A window for 1.23 is one key short in the installed release, and verify has to see that.
    assert report.ok == (model.report["newest_onnxruntime"] is None)
    assert "failed" not in {scenario.status for scenario in report.scenarios}


@each_basic_model
@pytest.mark.parametrize("padding", ["any", "right"])
def test_it_is_retargeted(model, padding, tmp_path):
    options = Options(padding=padding, packed_qkv=False)
    report = gqa_fuser.fuse(model.path, path := tmp_path / "again.onnx", options).report
    assert report.ok and {layer.status for layer in report.layers} == {"fused"}
    if model.options.get("last_token_logits"):  # the judge needs every token's logits
        assert gqa_fuser.verify(fixture(model.original), path).ok
        return
    found = verdicts(model.original, path)
    if model.options.get("guard") is False:  # it has lost position_ids for good
        del found["restarted-positions"]
    assert {"single", "long", "batch", "shared-buffer"} <= having("ok", found) and not having("WRONG", found)
    assert found["left-padded"] == "ok" or padding == "right"


NEWER = [name for name in RELEASED if name not in BASIC]


@pytest.mark.parametrize("model", [RELEASED[name] for name in NEWER], ids=NEWER)
def test_a_newer_form_is_retargeted_and_unfused(model, tmp_path):
    options = Options(ort_version="1.30", packed_qkv=False, window_cache=False, kv_cache="float")
    again = gqa_fuser.fuse(model.path, tmp_path / "again.onnx", options).report
    assert again.ok and {layer.status for layer in again.layers} == {"fused"}
    standard = gqa_fuser.unfuse(model.path, tmp_path / "standard.onnx").report
    assert standard.ok and standard.verified
    name = Path(model.original).name
    for path in (again.output, *[standard.output] * ("kv_cache" not in model.options)):
        assert verdicts_on(name, path) == dict.fromkeys(expected(name), "ok")
