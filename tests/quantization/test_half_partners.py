"""Graphs that share a cache change its type together, or not at all."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import folder_fixture
from support.decoder import DTYPES, open_session
from support.overflowing import cache_types, scaled, summary

import gqa_fuser
from gqa_fuser import Options

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
FIRST, LATER = "decoder_model.onnx", "decoder_with_past_model.onnx"


@pytest.fixture
def split(tmp_path):
    """Whisper's graphs for the prompt and for the later steps."""
    (folder := tmp_path / "split").mkdir()
    for name in (FIRST, LATER, "config.json"):
        shutil.copy(folder_fixture("optimum-whisper") / name, folder)
    return folder


def second_step(first, later):
    """Its logits. The cache goes from graph to graph as it is."""
    first, later = open_session(first), open_session(later)
    states = np.random.default_rng(0).normal(
        0, 1, (1, *(size if isinstance(size, int) else 8 for size in first.get_inputs()[1].shape[1:]))
    )
    feeds = {
        "input_ids": np.array([[5, 6, 7]]),
        "encoder_hidden_states": states.astype(DTYPES[first.get_inputs()[1].type]),
    }
    names = [each.name.replace("present", "past_key_values") for each in first.get_outputs()]
    given = dict(zip(names, first.run(None, feeds), strict=True)) | {
        "input_ids": np.array([[8]]),
        "cache_position": np.array([3]),
    }
    return later.run(["logits"], {each.name: given[each.name] for each in later.get_inputs()})[0]


def assert_it_generates(split, first, later, dtype):
    assert cache_types(first) == cache_types(later) == {dtype}
    want = second_step(split / FIRST, split / LATER)
    assert np.abs(second_step(first, later) - want).max() < 0.02 * np.abs(want).max()


def fuse(source, out, **options):
    return gqa_fuser.fuse(source, out, Options(precision="fp16", verify=False, **options)).report


def expose_the_scores(path):
    """This keeps the graph's self-attention from being fused."""
    model = onnx.load(path)
    scores = [node.input[0] for node in model.graph.node if node.op_type == "Softmax" and "self_attn" in node.name]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in scores)
    onnx.save(model, path)


@pytest.mark.parametrize("unfused", [(), (FIRST,), (FIRST, LATER)], ids=str)
def test_both_become_half_whether_or_not_their_layers_fuse(unfused, split, tmp_path):
    for name in unfused:
        expose_the_scores(split / name)
    report = fuse(split, out := tmp_path / "out")
    assert bool(report.fused) == (LATER not in unfused)
    assert_it_generates(split, out / FIRST, out / LATER, HALF)


@pytest.mark.parametrize("chosen", [FIRST, LATER])
def test_one_that_is_chosen_keeps_the_type_of_the_other(chosen, split, tmp_path):
    fuse(split, out := tmp_path / "out", only=[chosen])
    assert_it_generates(split, out / FIRST, out / LATER, FLOAT)
    assert (out / chosen).stat().st_size < 0.7 * (split / chosen).stat().st_size


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_so_does_one_that_is_given_alone_beside_the_other(target, split, tmp_path):
    report = fuse(split / LATER, out := tmp_path / "later.onnx", target=target)
    assert_it_generates(split, split / FIRST, out, FLOAT)
    assert "a graph that shares it has float32" in summary(report)


def test_with_no_partner_beside_it_the_cache_becomes_half(split, tmp_path):
    (split / FIRST).unlink()
    fuse(split / LATER, out := tmp_path / "later.onnx")
    assert cache_types(out) == {HALF}


def test_a_cache_that_does_not_fit_in_one_graph_stays_float32_in_both(split, tmp_path):
    scaled(split / FIRST, {"0/self_attn/v_proj": 1e4, "0/self_attn/out_proj": 1e-4}, split / FIRST)
    fuse(split, out := tmp_path / "out")
    assert cache_types(out / FIRST) == cache_types(out / LATER) == {FLOAT}


def test_transformers_js_gets_one_type_for_both_caches_of_a_merged_decoder(tmp_path):
    merged = folder_fixture("optimum-whisper") / "decoder_model_merged.onnx"
    graph = onnx.load(fuse(merged, tmp_path, layout="transformers.js").output).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    assert {dtype for name, dtype in types.items() if name.endswith((".key", ".value"))} == {HALF}
    assert types["encoder_hidden_states"] == FLOAT
