"""`--last-token-logits` selects the token as early as is exact."""

import json
from pathlib import Path

import numpy as np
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
