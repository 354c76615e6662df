"""A pass that an option asks for runs on a graph in which no layer fuses."""

import shutil

import numpy as np
import pytest
from support import fixture
from support.decoder import Decoder, Step, open_session, script

import gqa_fuser
from gqa_fuser import Options

EXPORT = fixture("optimum-llama-head12")  # no kernel takes its head size
RAGGED = np.array([[1] * 9, [0] * 4 + [1] * 5, [1] * 3 + [0] * 6])


def rewritten(path, **options):
    report = gqa_fuser.fuse(EXPORT, path, Options(**options)).report
    assert not report.fused and not report.ok and report.output == str(path)
    return report, Decoder(open_session(path))


def test_nothing_is_written_unless_an_option_asks_for_more(tmp_path):
    assert gqa_fuser.fuse(EXPORT, tmp_path / "out.onnx").report.output is None and not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"last_token_logits": True}, {"skip_padding": True}])
def test_the_token_regions_are_exact_and_check_the_mask(options, tmp_path):
    report, model = rewritten(tmp_path / "out.onnx", **options)
    steps = script(RAGGED, [1])
    want, got = (each.play(steps) for each in (Decoder(open_session(EXPORT)), model))
    if "skip_padding" in options:
        assert np.allclose(want[0][RAGGED == 1], got[0][RAGGED == 1], atol=1e-4)
    else:
        assert np.allclose(want[0][[0, 1, 2], [8, 8, 2]], got[0][:, 0], atol=1e-4)
    assert np.allclose(want[1], got[1], atol=1e-4)
    assert {each.code for each in report.restrictions if each.enforced} == {"mask_width", "token_inputs"}
    with pytest.raises(Exception, match="mask_width"):
        model.play([Step(steps[0].tokens, np.pad(RAGGED, [(0, 0), (0, 2)]), steps[0].positions)])


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.6), ("fp16", 0.7)])
def test_the_weights_shrink_and_the_loss_is_measured(precision, share, tmp_path):
    report, _ = rewritten(
        path := tmp_path / "out.onnx", precision=precision, block_size=16 if precision == "int8" else None
    )
    assert 0 < report.loss.divergence < 0.01 and path.stat().st_size < share * EXPORT.stat().st_size


def test_without_guards_the_restrictions_are_not_enforced(tmp_path):
    report, _ = rewritten(path := tmp_path / "out.onnx", last_token_logits=True, guard=False)
    assert {each.code: each.enforced for each in report.restrictions} == {"mask_width": False, "token_inputs": False}
    assert b"guard [" not in path.read_bytes()


def test_if_a_pass_cannot_apply_either_both_reasons_are_given_and_nothing_is_written(tmp_path):
    report = gqa_fuser.fuse(EXPORT, tmp_path / "out.onnx", Options(precision="int8", kv_cache="int8")).report
    assert report.layers[0].refusal.code == "head_size" and "no layer is fused" in report.warnings[-1]
    assert report.output is None and not list(tmp_path.iterdir())


def test_an_encoder_of_a_folder_keeps_all_its_tokens(tmp_path):
    (tmp_path / "export").mkdir()
    shutil.copy(EXPORT, tmp_path / "export/decoder_model.onnx")
    shutil.copy(fixture("optimum-bert"), tmp_path / "export/encoder_model.onnx")
    report = gqa_fuser.fuse(tmp_path / "export", tmp_path / "out", Options(last_token_logits=True)).report
    assert [graph.status for graph in report.graphs] == ["rewritten", "copied"]
    assert "mask_width" in {each.code for each in report.restrictions} and "Fused 0 of 1" in str(report)
    assert (tmp_path / "out/encoder_model.onnx").read_bytes() == fixture("optimum-bert").read_bytes()
