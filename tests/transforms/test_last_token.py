"""`--last-token-logits` selects the token as early as is exact."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import fixture
from support.caches import Between, Pair
from support.decoder import Decoder, open_session, script
from support.recent import RECENT, Driver, recent

import gqa_fuser
from gqa_fuser import Options, UsageError

RAGGED = np.array([[1] * 12, [0] * 5 + [1] * 7, [1] * 3 + [0] * 9])


def last_tokens(logits, mask):
    ends = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
    return logits[np.arange(len(mask)), ends][:, None]


def tokens_in(session, op):
    """How many of each row every such node has had."""
    events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    return [each["input_type_shape"][0]["float"][1] for each in events if each.get("op_name") == op]


@pytest.mark.parametrize("options", [{}, {"padding": "compact"}, {"skip_padding": True}])
def test_all_after_the_last_attention_runs_on_one_token(options, tmp_path):
    export, path = fixture("optimum-llama"), tmp_path / "fused.onnx"
    gqa_fuser.fuse(export, path, Options(last_token_logits=True, verify=False, **options))
    session = open_session(path, profile=tmp_path / "profile")
    want, got = (Decoder(each).play(script(RAGGED, []))[0] for each in (open_session(export), session))
    assert np.allclose(last_tokens(want, RAGGED), got, atol=1e-4)
    assert tokens_in(session, "MatMul").count(1) == 5  # the output projection, the MLP's three, and the head


@pytest.mark.parametrize(
    ("name", "options"),
    [("dynamo-gemma4", {}), ("dynamo-gemma4", {"padding": "compact"}), ("hf-gemma4", {"ort_version": "1.32"})],
)
def test_so_do_the_layers_that_borrow_a_cache(name, options, tmp_path):
    options = Options(last_token_logits=True, verify=False, **options)
    gqa_fuser.fuse(recent(name), path := tmp_path / "fused.onnx", options)
    mask = RAGGED if options.padding is None else RAGGED[:2]
    steps = script(mask, [1])
    session = open_session(path, profile=tmp_path / "profile")
    want, got = (Driver(each, RECENT[name]).play(steps) for each in (open_session(recent(name)), session))
    assert np.allclose(last_tokens(want[0], mask), got[0], atol=1e-3) and np.allclose(want[1], got[1], atol=1e-3)
    assert tokens_in(session, "GroupQueryAttention")[:4] == [12, 12, 1, 1]


@pytest.mark.parametrize("kind", ["slots", "triangle", "neighbours", "outputs"])
def test_it_stops_at_a_node_that_needs_the_other_tokens(kind, tmp_path):
    pair = Pair(Between(kind).model(), tmp_path, last_token_logits=True, verify=False)
    feeds = pair.feeds(RAGGED, 12)
    outputs = ["logits", "hidden.2"] if kind == "outputs" else ["logits"]
    want, got = (session.run(outputs, feeds) for session in pair.sessions)
    assert np.allclose(last_tokens(want[0], RAGGED), got[0], atol=1e-2)
    assert all(np.allclose(a[RAGGED == 1], b[RAGGED == 1], atol=1e-3) for a, b in zip(want[1:], got[1:], strict=True))


def test_a_head_that_quantizes_all_tokens_in_one_node_is_refused(tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(fixture("optimum-llama-q8"), settings)
    with pytest.raises(UsageError, match="takes its scale from all tokens"):
        gqa_fuser.fuse(tmp_path / "optimized.onnx", options=Options(last_token_logits=True, verify=False))


GENAI = {"layout": "genai", "eos_token_id": (2,)}


def rewritten_again(command, path, output):
    if command == "unfuse":
        return gqa_fuser.unfuse(path, output).report
    return gqa_fuser.fuse(path, output, Options(padding="any")).report


@pytest.mark.parametrize("command", ["fuse", "unfuse"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-llama", GENAI),
        ("optimum-llama", {"target": "webgpu", "graph_capture": True}),
        ("dynamo-gemma4", {}),
        ("dynamo-gemma4", GENAI),
        ("dynamo-gemma4", {"skip_padding": True}),
    ],
)
def test_the_model_is_retargeted_and_unfused_with_its_last_token(name, options, command, tmp_path):
    export = recent(name) if name in RECENT else fixture(name)
    first = gqa_fuser.fuse(export, tmp_path / "first", Options(last_token_logits=True, verify=False, **options))
    path = tmp_path / "second.onnx"
    assert rewritten_again(command, first.report.output, path).ok
    steps = script(RAGGED[:2], [1])
    drivers = [
        Driver(each, RECENT[name]) if name in RECENT else Decoder(each) for each in map(open_session, (export, path))
    ]
    want, got = (driver.play(steps) for driver in drivers)
    assert np.allclose(last_tokens(want[0], RAGGED[:2]), got[0], atol=1e-3) and np.allclose(want[1], got[1], atol=1e-3)


def test_layers_for_one_token_are_left_if_another_tool_has_changed_the_selection():
    model = gqa_fuser.fuse(recent("dynamo-gemma4"), options=Options(last_token_logits=True, verify=False)).model
    flatten = next(node for node in model.graph.node if node.op_type == "Flatten" and "last_token" in node.output[0])
    flatten.output[0], name = "rows", flatten.output[0]
    model.graph.node.append(onnx.helper.make_node("Cast", ["rows"], [name], to=onnx.TensorProto.FLOAT))
    assert not gqa_fuser.fuse(model, options=Options(padding="right")).report.fused
