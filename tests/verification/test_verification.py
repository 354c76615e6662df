"""Both verifications pass what is right, and fail when the scale, the rotary or the window is corrupted."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import command, fixture, gqa_nodes

import gqa_fuser
from gqa_fuser import Options, UsageError, VerificationError
from gqa_fuser.lower.nodes import tables
from gqa_fuser.lower.nodes.emit import _Emitter as Emitter

RIGHT = Options(padding="right")
CORRUPTIONS = [
    ("optimum-llama", {"scale": 0.26}),
    ("optimum-llama", {"rotary_interleaved": 1}),
    ("optimum-llama-fp16", {"scale": 0.35}),
    ("optimum-mistral", {"local_window_size": 9}),
    ("optimum-mistral-w4096", {"local_window_size": 4000}),
    ("dynamo-gemma2", {"softcap": 2.5}),
]


def corrupt(node, changes):
    kept = [attribute for attribute in node.attribute if attribute.name not in changes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*change) for change in changes.items())])


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(("name", "changes"), [*CORRUPTIONS, ("torchscript-llama-bf16", {"scale": 0.3})])
def test_a_wrong_layer_stops_fuse(name, changes, layer, tmp_path, monkeypatch):
    correct, layers = Emitter._with_constants, iter(range(2))
    monkeypatch.setattr(
        Emitter, "_with_constants", lambda *given: replace(correct(*given), **changes if next(layers) == layer else {})
    )
    with pytest.raises(VerificationError, match="the error is"):
        gqa_fuser.fuse(fixture(name), tmp_path / "out", RIGHT)
    assert not list(tmp_path.iterdir())


def test_a_rotary_table_that_is_wrong_only_far_out_stops_fuse(monkeypatch):
    correct = tables._joined

    def wrapped(pieces):
        yield np.concatenate(list(correct(pieces)))[np.arange(3000) % 2900]

    monkeypatch.setattr(tables, "_joined", wrapped)
    for options in (Options(max_positions=3000), Options(max_positions=3000, do_rotary=True)):
        with pytest.raises(VerificationError, match=r"far positions|decode after"):
            gqa_fuser.fuse(fixture("optimum-llama"), options=options)


def test_no_verify_says_so(tmp_path):
    done = command("fuse", fixture("optimum-llama"), "-o", tmp_path / "out.onnx", "--no-verify")
    assert done.returncode == 0 and "NO (--no-verify)" in done.stdout


@pytest.mark.parametrize(("name", "changes"), CORRUPTIONS)
def test_verify_finds_a_wrong_attribute(name, changes):
    model = gqa_fuser.fuse(fixture(name), options=RIGHT).model
    assert gqa_fuser.verify(fixture(name), model).ok
    corrupt(gqa_nodes(model)[0], changes)
    report = gqa_fuser.verify(fixture(name), model)
    assert not report.ok and "wrong" in {scenario.status for scenario in report.scenarios}


def test_verify_finds_a_wrong_rotary_table_and_exits_1(tmp_path):
    model = gqa_fuser.fuse(fixture("optimum-llama"), good := tmp_path / "good.onnx", RIGHT).model
    table = next(tensor for tensor in model.graph.initializer if tensor.name == gqa_nodes(model)[0].input[8])
    table.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(table), table.name))
    onnx.save(model, bad := tmp_path / "bad.onnx")
    done = [command("verify", fixture("optimum-llama"), path) for path in (good, bad)]
    assert [each.returncode for each in done] == [0, 1]
    assert "The models agree" in done[0].stdout and "NOT shown to agree" in done[1].stdout


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        (Options(), {"several tokens after a past, in a batch"}),
        (Options(ort_version="1.32"), set()),
        (
            Options(ort_version="1.32", padding="right", do_rotary=False),
            {"left-padded batch", "gaps in the prompt", "padding after a past"},
        ),
    ],
)
def test_verify_tells_a_stated_restriction_from_a_failure(options, refused):
    original = fixture("optimum-llama")
    report = gqa_fuser.verify(original, gqa_fuser.fuse(original, options=options).model)
    expected = dict.fromkeys([*refused, "a mask that is wider than the tokens"], "refused")
    rejected = ["a mask of one column after a past", "a mask of the new tokens alone after a past"]
    expected |= dict.fromkeys([*rejected, "a longer cache in the last layer"], "skipped")
    assert report.ok and {each.name: each.status for each in report.scenarios if each.status != "ok"} == expected
    assert {"shared buffer", "decode after 4200 tokens"} <= {each.name for each in report.scenarios}


def test_verify_fails_on_an_error_that_the_model_did_not_announce():
    original = fixture("optimum-llama")
    honest, guarded = (gqa_fuser.fuse(original, options=each).model for each in (Options(), RIGHT))
    guarded.metadata_props[-1].CopyFrom(honest.metadata_props[-1])
    report = gqa_fuser.verify(original, guarded)
    assert not report.ok and {s.status for s in report.scenarios if s.name == "left-padded batch"} == {"failed"}


def test_verify_tells_two_different_models_apart():
    assert not gqa_fuser.verify(fixture("optimum-llama"), fixture("optimum-mistral")).ok


def test_a_provider_that_is_not_installed():
    with pytest.raises(UsageError, match=r"not installed\. Choose one of: .*CPUExecutionProvider"):
        gqa_fuser.verify(fixture("optimum-llama"), fixture("optimum-llama"), provider="abacus")
