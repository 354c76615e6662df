"""Other spellings of each kind of cache and mask, the feeds that only they allow, and their near misses."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import fixture
from support.caches import (
    CAPACITY,
    ClearedInBatches,
    Custom,
    CutShort,
    Differential,
    Filled,
    Front,
    Hybrid,
    Inverted,
    Latent,
    Pair,
    Spans,
    Stacked,
    Static,
    in_float16,
)
from support.callers import Loop
from support.edits import add_input, add_node, redirect
from support.synthetic import Spelling, Variant, build

import gqa_fuser
from gqa_fuser import Options

LEFT = np.array([[1] * 6, [0] * 2 + [1] * 4])
RIGHT = LEFT[:, ::-1]


def refusals(model, **options):
    return [layer.refusal for layer in gqa_fuser.inspect(model, Options(**options)).layers if layer.refusal]


def in_slots(mask):
    return np.pad(mask, [(0, 0), (0, CAPACITY - len(mask[0]))])


def empty_from(*offsets):
    """Static caches whose rows are filled up to there."""
    filled = np.arange(CAPACITY)[:, None] < np.reshape(offsets, (-1, 1, 1, 1))
    names = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    random = np.random.default_rng(1)
    return {name: random.standard_normal((len(offsets), 2, CAPACITY, 16)) * filled for name in names}


@pytest.mark.parametrize("write", ["TensorScatter", "ScatterElements", "ScatterND"])
def test_each_row_of_a_static_cache_has_its_own_offset(write, tmp_path):
    pair = Pair(Static(write).model(), tmp_path)
    ones = np.ones((2, CAPACITY), int)
    assert pair.report.shared_buffer and "offset" in {each.role for each in pair.report.signature}
    assert pair.outcome(ones, 1, 9, offset=[9, 2], **empty_from(9, 2)) == "ok"
    assert pair.outcome(in_slots(LEFT), 6, 0, offset=[0, 0], **empty_from(0, 0)) == "ok"  # at padded tokens too
    assert pair.outcome(ones, 1, 9, offset=[9, 2]) == "ok"  # the slots after the new tokens too
    assert all(each.enforced for each in pair.report.restrictions)


def test_a_static_cache_with_lengths_in_place_of_a_mask(tmp_path):
    pair = Pair(Filled("TensorScatter").model(), tmp_path)
    assert {each.role for each in pair.report.signature} >= {"offset", "filled"}
    step = {"offset": [9, 2], **empty_from(9, 2)}
    assert pair.outcome(LEFT, 1, 9, filled=[10, 3], **step) == "ok"
    assert pair.outcome(LEFT, 1, 9, filled=[4, 0], **step) == "ok"
    assert pair.outcome(LEFT, 1, 9, filled=[10, 5], **step) == "unread_keys"


def test_a_static_cache_that_is_written_at_every_second_slot_is_left():
    assert {each.code for each in refusals(Static("ScatterElements", stride=2).model())} == {"cache_update"}


def test_a_kernel_without_a_bias_takes_a_static_cache_with_no_padding(tmp_path):
    pair = Pair(Static("ScatterND").model(), tmp_path, ort_version="1.21")
    assert not any(layer.form.attention_bias for layer in pair.report.layers)
    step = {"offset": [5, 5], **empty_from(5, 5)}
    assert pair.outcome(np.ones((2, CAPACITY), int), 1, 5, **step) == "ok"
    assert pair.outcome(in_slots(LEFT), 1, 5, **step) == "plain_mask"


@pytest.mark.parametrize("past", [0, 2, 3, 7])
def test_a_cache_that_is_cut_short_before_it_is_read(past, tmp_path):
    pair = Pair(CutShort(window=4).model(), tmp_path)
    assert {layer.attention.cache_kind for layer in pair.report.layers} == {"trimmed"}
    assert pair.outcome(np.arange(past + 2)[None] != past - 1, 2) == "ok"


@pytest.mark.parametrize("padding", ["any", "right"])
def test_all_caches_in_one_tensor(padding, tmp_path):
    pair = Pair(Stacked().model(), tmp_path, padding=padding)
    assert not pair.report.shared_buffer
    assert pair.outcome([[1] * 8], 3) == "ok"
    assert pair.outcome(LEFT, 1, at=LEFT[:, -1:] == 1) == ("ok" if padding == "any" else "right_padding")


def test_an_inverted_mask(tmp_path):
    pair = Pair(Inverted().model(), tmp_path)
    assert all(layer.form.causal and layer.form.verbatim for layer in pair.report.layers)
    assert {pair.outcome(1 - mask, new) for mask in (LEFT, RIGHT) for new in (1, 6)} == {"ok"}
    assert {each.code for each in refusals(Inverted().model(), layout="genai")} == {"mask_input"}
    assert refusals(pair.report.output, last_token_logits=True) and not refusals(pair.report.output)
    assert {each.code for each in refusals(in_float16(Inverted(rotary=None).model()))} == {"mask_input"}


@pytest.mark.parametrize("rows", [None, 5])
@pytest.mark.parametrize("padding", ["any", "right"])
def test_embeddings_in_front_of_the_tokens(rows, padding, tmp_path):
    pair = Pair(Front(rows).model(), tmp_path, padding=padding)
    assert "whole model agrees" in pair.report.verification
    for front, past in ((rows or 3, 0), (rows or 0, 4)):
        given = {"input_ids": [[7, 8]], "image": np.random.default_rng(0).normal(0, 1, (1, front, 24))}
        assert pair.outcome([[1] * (past + front + 2)], front + 2, **given) == "ok"


@pytest.mark.parametrize("mask", ["add", "where"])
def test_a_hybrid_that_reads_padded_tokens_gets_their_old_values(mask, tmp_path):
    pair = Pair(Hybrid(Spelling(mask=mask)).model(), tmp_path)
    assert [layer.form.verbatim for layer in pair.report.layers] == [True, False]
    assert {pair.outcome(each, 6, outputs=["next_sum"]) for each in (LEFT, RIGHT)} == {"ok"}


def test_a_hybrid_without_a_bias_takes_no_padding(tmp_path):
    pair = Pair(Hybrid().model(), tmp_path, padding="right")
    assert (pair.outcome([[1] * 6], 6), pair.outcome(RIGHT, 6)) == ("ok", "no_padding")


def with_a_free_mask(spelling=None, **variant):
    class Free(Custom):
        def hide(self, scores):
            if not any(value.name == "bias" for value in self.inputs):
                self.input("bias", TensorProto.FLOAT, [self.B, "heads", self.S, "total"])
                self.inputs[-1].type.tensor_type.shape.dim[1].dim_value = 4
            return self.op("Add", scores, "bias")

    return Free(spelling, **variant).model()


@pytest.mark.parametrize("variant", [{}, {"sinks": True}, {"softcap": 3.0}])
def test_a_token_that_sees_no_key_gets_what_it_did(variant, tmp_path):
    pair = Pair(with_a_free_mask(**variant), tmp_path, ort_version="1.32")
    lowest = np.finfo(np.float32).min
    bias = np.random.default_rng(0).choice([0, -2, lowest, -np.inf], (1, 4, 3, 7))
    bias[..., 0] = lowest
    bias[0, 1, 0] = lowest
    bias[0, 2, 1, 1:] = [-np.inf, lowest] * 3
    assert pair.outcome([[1] * 7], 3, bias=bias) == "ok"


def test_a_latent_cache_of_one_part(tmp_path):
    pair = Pair(Latent().model(), tmp_path)
    assert {(layer.attention.kv_heads, layer.attention.head_size) for layer in pair.report.layers} == {(1, 24)}
    assert pair.outcome([[1] * 9], 4) == "ok" and not pair.report.shared_buffer


def test_a_latent_projection_with_a_bias_is_left():
    (refusal, _) = refusals(Latent(shift=1e-6).model())
    assert refusal.code == "latent_attention" and "with a bias" in refusal.found


def test_layers_that_share_a_cache_are_fused_together_or_not_at_all():
    model = build(Variant(layers=2, twist="shared_kv"))
    assert not refusals(model)
    softmax = [node for node in model.graph.node if node.op_type == "Softmax"][-1]
    redirect(model, softmax.output[0], lambda weights: add_node(model, "Mul", weights, np.float32(0.9)))
    assert [each.code for each in refusals(model)] == ["shared_kv", "score_function"]


def test_a_cached_step_with_no_causal_mask_takes_one_token(tmp_path):
    model = onnx.load(fixture("interfaces/no-causal-mask"))
    for folder, options, several in (("old", {}, "one_token"), ("new", {"ort_version": "1.30"}, "ok")):
        (tmp_path / folder).mkdir()
        pair = Pair(model, tmp_path / folder, **options)
        assert (pair.outcome([[1] * 6], 1), pair.outcome([[1] * 6], 2)) == ("ok", several)


def test_a_prefix_is_not_taken_for_a_missing_causal_mask():
    assert {each.code for each in refusals(build(Variant(twist="prefix")))} == {"not_causal"}


def test_a_causal_graph_with_a_bias_input_needs_no_release(tmp_path):
    model = build()
    softmax = next(node for node in model.graph.node if node.op_type == "Softmax")
    extra = add_input(model, "extra", TensorProto.FLOAT, [Custom.B, 1, Custom.S, Custom.T])
    softmax.input[0] = add_node(model, "Add", softmax.input[0], extra)
    pair = Pair(model, tmp_path)
    assert pair.outcome([[1] * 5], 3, extra=np.random.default_rng(0).normal(0, 1, (1, 1, 3, 5))) == "ok"
    assert pair.outcome([[1] * 5], 3, extra=np.full((1, 1, 3, 5), [0, 0, 0, 0, np.finfo("f").max])) == "unread_keys"


@pytest.mark.parametrize(("most", "batch"), [(10**6, 1), (9, 10)])
def test_padding_that_is_cleared_only_at_some_sizes_keeps_its_old_values(most, batch, tmp_path):
    pair = Pair(ClearedInBatches(most).model(), tmp_path)
    assert pair.outcome([LEFT[1]] * batch, 6, outputs=["next_sum"]) == "ok"


@pytest.mark.parametrize(("reads_padding", "left"), [(True, "no_padding"), (False, "ok")])
def test_in_float16_no_later_node_may_read_a_token_that_sees_no_key(reads_padding, left, tmp_path):
    class Model(Spans, Hybrid if reads_padding else Custom):
        pass

    pair = Pair(in_float16(Model(rotary=None, layers=1).model()), tmp_path, ort_version="1.30")
    text = {"token_type_ids": 0 * LEFT, "tolerance": 0.05}
    assert pair.outcome(RIGHT, 6, at=RIGHT == 1, **text) == "ok"
    assert pair.outcome(LEFT, 6, at=LEFT == 1, **text) == left
    assert ("blind_tokens" in {each.code for each in pair.report.restrictions}) != reads_padding


def test_in_float16_a_token_that_attends_to_a_blind_one_raises():
    model = in_float16(onnx.load(fixture("recent/dynamo-llama-mask4d")))
    fused = Loop(gqa_fuser.fuse(model, options=Options(ort_version="1.30")).model)
    for sees_the_first, outcome in ((False, nullcontext()), (True, pytest.raises(Exception, match="blind_tokens"))):
        visible = np.array([[0, 0, 0], [0, 1, 0], [sees_the_first, 1, 1]], bool)
        with outcome:
            fused.start(1, 0).step([[1] * 3], 3, attention_mask=np.where(visible, 0, -65504)[None, None])


def test_an_image_may_cover_padding_only_if_every_layer_keeps_its_values(tmp_path):
    pair = Pair(Spans(layers=1).model(), tmp_path, ort_version="1.30")
    assert pair.outcome(LEFT, 6, token_type_ids=[[1, 1, 1, 1, 0, 0]] * 2) == "ok"


def test_layers_whose_keys_are_parts_of_one_tensor_do_not_share_them(tmp_path):
    pair = Pair(Differential(layers=1).model(), tmp_path, verify=False)
    assert [layer.form.borrowed for layer in pair.report.layers] == [False, False]
    assert pair.outcome([[1] * 6], 6) == "ok"


def test_a_layer_that_borrows_is_verified_within_its_owners_restrictions(tmp_path):
    class WindowedOwner(Custom):
        def hide(self, scores):
            self.v = replace(self.v, window=None if self.twist else 3)
            return super().hide(scores)

    pair = Pair(WindowedOwner(twist="shared_kv").model(), tmp_path, padding="right", do_rotary=False)
    assert [layer.attention.window for layer in pair.report.layers] == [3, None]


@pytest.mark.parametrize("rows", [None, 5])
def test_the_last_token_after_embeddings_in_front(rows, tmp_path):
    class AllRows(Front):
        before_head = Custom.before_head

    pair = Pair(AllRows(rows).model(), tmp_path, last_token_logits=True)
    feeds = pair.feeds([[1] * 7 + [0]], 8, input_ids=[[7, 8, 9]], image=np.ones((1, 5, 24)))
    want, got = (session.run(["logits"], feeds)[0] for session in pair.sessions)
    assert np.allclose(want[:, 6:7], got, atol=1e-4)


def test_a_latent_cache_that_other_nodes_read_is_no_shared_buffer(tmp_path):
    for shows_values in (False, True):
        report = gqa_fuser.inspect(Latent(shows_values=shows_values).model(), Options(ort_version="1.32"))
        assert report.ok and not (shows_values and report.shared_buffer)
