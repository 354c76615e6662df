"""Graphs that pass a cache to each other get forms that agree, or are both left."""

import shutil

import numpy as np
import onnx
import pytest
from support import contents, fixture, gqa_nodes
from support.decoder import open_session
from support.edits import with_two_ands

import gqa_fuser
from gqa_fuser import Options


def appending(padding, **options):
    """For a caller who promises to leave the cache alone, so that it can be compact."""
    return Options(padding=padding, shared_buffer=True, **options)


def expose_the_scores(path, layers=1):
    """This keeps the first layers from being fused."""
    model = onnx.load(path)
    for softmax in [node for node in model.graph.node if node.op_type == "Softmax"][:layers]:
        model.graph.output.append(onnx.helper.make_tensor_value_info(softmax.input[0], onnx.TensorProto.FLOAT, None))
    onnx.save(model, path)


def generate(folder, mask):
    """The logits of four steps after a prompt."""
    prefill, decode = (open_session(folder / name) for name in ("prefill.onnx", "decode.onnx"))
    tokens = np.random.default_rng(0).integers(3, 128, (2, mask.shape[1] + 4))
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    outputs = prefill.run(None, {"input_ids": tokens[:, :-4], "attention_mask": mask, "position_ids": positions})
    names = [each.name for each in decode.get_inputs() if "cache" in each.name]
    steps = []
    for token in tokens[:, -4:].T:
        feeds = dict(zip(names, (each for each in outputs if each.ndim == 4), strict=True))
        feeds["position_ids"] = mask.sum(1, keepdims=True)
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        outputs = decode.run(None, feeds | {"input_ids": token[:, None], "attention_mask": mask})
        steps.append(next(each for each in outputs if each.ndim == 3))
    return np.stack(steps)


@pytest.mark.parametrize(("padding", "pads"), [("any", 3), ("right", 0)])
def test_a_pair_generates_as_before(padding, pads, pair, tmp_path):
    report = gqa_fuser.fuse(pair, tmp_path / "out", Options(padding=padding)).report
    assert report.ok and [layer.form.padding for layer in report.layers] == [padding] * 4
    mask = np.array([[1] * 7, [0] * pads + [1] * (7 - pads)])
    np.testing.assert_allclose(generate(tmp_path / "out", mask), generate(pair, mask), atol=1e-4)


@pytest.mark.parametrize("odd", ["prefill.onnx", "decode.onnx"])
def test_both_are_left_if_one_cannot_follow(odd, pair, tmp_path):
    expose_the_scores(pair / odd)
    report = gqa_fuser.fuse(pair, tmp_path / "out", Options(verify=False)).report
    assert [graph.status for graph in report.graphs] == ["left", "left"] and not (tmp_path / "out").exists()
    assert sorted(layer.refusal.code for layer in report.layers) == ["cache_partner"] * 3 + ["weights_used"]
    assert not gqa_fuser.inspect(pair).fused


def test_a_merged_decoder_needs_no_partner(whisper, tmp_path):
    expose_the_scores(whisper / "decoder_with_past_model.onnx")
    report = gqa_fuser.fuse(whisper, tmp_path / "out", Options(verify=False)).report
    assert [graph.status for graph in report.graphs] == ["left", "rewritten", "left", "copied"] and not report.ok
    before, after = contents(whisper), contents(tmp_path / "out")
    assert [name for name in before if before[name] != after[name]] == ["decoder_model_merged.onnx"]


def test_other_precisions_and_whole_decoders_are_no_partners(pair, tmp_path):
    shutil.copy(pair / "decode.onnx", pair / "decode_q4.onnx")
    expose_the_scores(pair / "decode_q4.onnx")
    (pair / "draft").mkdir()
    shutil.copy(fixture("optimum-llama"), pair / "draft/model.onnx")
    shutil.copy(pair / "draft/model.onnx", pair / "draft/other.onnx")
    expose_the_scores(pair / "draft/other.onnx")
    report = gqa_fuser.inspect(pair)
    assert {graph.status for graph in report.graphs} == {"rewritten"} and report.fused == 8


@pytest.mark.parametrize(("padding", "nodes"), [("any", 2), ("right", 0)])
def test_one_of_a_pair_can_be_chosen_only_if_its_cache_stays_as_it_was(padding, nodes, pair):
    result = gqa_fuser.fuse(pair, None, appending(padding, only=("decode.onnx",), verify=False))
    assert len(gqa_nodes(result.model)) == nodes and result.report.ok == bool(nodes)


def test_one_of_a_fused_pair_cannot_get_another_padding(pair, tmp_path):
    gqa_fuser.fuse(pair, fused := tmp_path / "fused", appending("right", verify=False))
    assert not gqa_fuser.inspect(fused, Options(only=("prefill.onnx",), padding="any")).fused
    assert gqa_fuser.inspect(fused, appending("right", only=("prefill.onnx",))).ok
    assert gqa_fuser.inspect(fused, Options(padding="any")).ok


@pytest.mark.parametrize("name", ["decode_q4.onnx", "steps/model.onnx"])
def test_a_graph_for_later_steps_finds_its_partner_under_any_name(name, pair):
    (pair / "steps").mkdir()
    (pair / "decode.onnx").rename(pair / name)
    right = appending("right", only=("*",))
    assert gqa_fuser.inspect(pair, right).ok
    expose_the_scores(pair / "prefill.onnx")
    assert gqa_fuser.inspect(pair, right).fused == 3  # the prompt's other layer still has the guard
    assert gqa_fuser.inspect(pair, appending("compact", only=("*",))).fused == 1
    report = gqa_fuser.inspect(pair, appending("right", only=(name,)))
    assert {layer.refusal.code for layer in report.layers} == {"cache_partner"}
    assert gqa_fuser.inspect(pair, Options(only=(name,))).ok


@pytest.mark.parametrize("name", ["prefill.onnx", "decode.onnx"])
def test_by_default_one_of_a_pair_is_right_beside_the_unfused_other(name, pair, tmp_path):
    shutil.copytree(pair, out := tmp_path / "out")
    assert gqa_fuser.fuse(pair / name, out / name, Options(target="portable"), force=True).report.ok
    mask = np.array([[1] * 7, [0] * 3 + [1] * 4])
    np.testing.assert_allclose(generate(out, mask), generate(pair, mask), atol=1e-4)


@pytest.mark.parametrize(("name", "padding"), [("decode", "right"), ("decode", "compact"), ("prefill", "compact")])
def test_a_compact_cache_needs_a_partner_that_has_one(name, padding, pair, tmp_path):
    graph, options = pair / f"{name}.onnx", appending(padding, verify=False)
    for report in (gqa_fuser.inspect(graph, options), gqa_fuser.fuse(graph, tmp_path / "out.onnx", options).report):
        assert {layer.refusal.code for layer in report.layers} == {"cache_partner"}
    assert not (tmp_path / "out.onnx").exists()
    assert gqa_fuser.fuse(pair, fused := tmp_path / "fused", options).report.ok
    assert gqa_fuser.inspect(fused / graph.name, options).ok
    assert not gqa_fuser.inspect(fused / graph.name).fused  # the original's layout would not suit the other any more


def test_a_right_padded_prompt_has_the_originals_cache(pair):
    assert gqa_fuser.inspect(pair / "prefill.onnx", appending("right")).ok


def test_a_partner_that_stays_unfused_must_be_right_on_the_target(pair):
    decode, webgpu = pair / "decode.onnx", Options(target="webgpu")
    expose_the_scores(pair / "prefill.onnx", layers=2)
    assert gqa_fuser.inspect(decode, webgpu).ok
    onnx.save(with_two_ands(onnx.load(pair / "prefill.onnx")), pair / "prefill.onnx")
    assert "an And" in gqa_fuser.inspect(decode, webgpu).layers[0].refusal.found
    assert gqa_fuser.inspect(decode).ok


def test_a_pair_can_skip_the_padding(pair, tmp_path):
    assert gqa_fuser.fuse(pair, tmp_path / "out", Options(skip_padding=True)).report.ok
    mask = np.array([[1] * 7, [0] * 3 + [1] * 4])
    np.testing.assert_allclose(generate(tmp_path / "out", mask), generate(pair, mask), atol=1e-4)


def test_without_a_mask_no_cache_has_gaps(whisper):
    expose_the_scores(whisper / "decoder_model.onnx", layers=4)
    report = gqa_fuser.inspect(whisper / "decoder_with_past_model.onnx", Options(padding="right"))
    assert report.ok
