"""An existing GroupQueryAttention node, spelled out as what it means.

A node whose lengths are sum(mask) - 1 is wrong for left padding. It is read as what it computes for each row alone:
padding is hidden, and positions and the window count only unpadded tokens. If gqa-fuser wrote it, its marks and guards
say what the graph before it did with the inputs that it refuses, and it is read as that graph.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.expand.operators import Expansion
from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.ort.marks import COUNTS_SLOTS, COUNTS_TOKENS, WINDOW_COUNTS_PADDING, guard_code, is_marked, window_of
from gqa_fuser.passes.attention.lift.context import Context
from gqa_fuser.probe.audit import landmarks

_INPUTS = {*range(12), 14, 15, 16}
_ATTRIBUTES = "do_rotary kv_num_heads local_window_size num_heads qk_norm_epsilon rotary_interleaved scale softcap"
_DEFAULTS = {"causal": 1, "smooth_softmax": 0, "qk_output": 0, "sliding_window_cache": 0}


@dataclass(frozen=True)
class Lengths:
    compacts: bool  # they count the unpadded tokens, so the kernel closes the gaps in each row's cache
    guards: frozenset[str]  # the codes of the guards that they pass through


def read_lengths(context: Context, node: Node) -> Lengths:
    return context.once(("lengths", node.input(5), node.input(10) is None), lambda: _lengths(context, node))


def _lengths(context: Context, node: Node) -> Lengths:
    cut = context.evaluator.cut(context.scope, [node.required(5)])
    forms = {"width", "count", *(["last"] if node.input(10) else [])}
    for step in context.padded_steps():
        found = context.evaluator.run(cut, step)[0].reshape(-1) + 1
        expected = {
            "width": step.total,
            "count": step.mask.sum(axis=1),
            "last": step.total - step.mask[:, ::-1].argmax(axis=1),
        }
        forms = {form for form in forms if len(found) == step.batch and (found == expected[form]).all()}
    if not forms or landmarks(cut) or (forms == {"count"} and node.input(10)):
        raise Refuse(
            Code.OPERATOR_FORM, "GroupQueryAttention whose seqlens_k does not follow from the mask or the cache"
        )
    return Lengths(forms == {"count"}, frozenset(filter(None, map(guard_code, cut.nodes))))


def expand_grouped(e: Expansion) -> None:
    b, node, context = e.b, e.node, e.context
    e.understands(_INPUTS, 3, " ".join([_ATTRIBUTES, *(name for name, v in _DEFAULTS.items() if node.get(name) == v)]))
    heads, kv_heads = node.get("num_heads", 1), node.get("kv_num_heads", 1)
    size = e.fixed(node.output, -1) // max(heads, 1)
    counts = (heads, kv_heads, kv_heads)
    parts = [t.name for t in node.reads[:3]] if node.input(1) else b.split(node.input(0), [n * size for n in counts])
    query, key, value = (b.op("Reshape", part, [0, 0, count, size]) for part, count in zip(parts, counts, strict=True))
    if node.input(14):
        epsilon = node.get("qk_norm_epsilon", 1e-6)
        query, key = (
            b.op("SimplifiedLayerNormalization", x, node.input(i), axis=-1, epsilon=epsilon, stash_type=1)
            for x, i in ((query, 14), (key, 15))
        )

    lengths, new, past = read_lengths(context, node), context.signature.new, context.past
    distance = e.distance(new, past + new, past)
    biases = [e.causal(new, past + new, past), *([node.required(10).name] if node.input(10) else [])]
    positions = b.along("Unsqueeze", b.op("Range", e.size(past), e.size(past + new), 1), [0])
    if lengths.compacts:
        biases += e.key_padding(context.signature.mask, -np.inf)
    if lengths.compacts or is_marked(node.proto, COUNTS_TOKENS):
        ones = b.op("Cast", b.op("Cast", context.signature.mask, to=TensorProto.BOOL), to=TensorProto.INT64)
        seen = b.op("CumSum", ones, 1)
        own = b.op("Slice", seen, b.along("Unsqueeze", e.size(past), [0]), [ENDLESS], [1])
        if lengths.compacts and not is_marked(node.proto, WINDOW_COUNTS_PADDING):
            distance = b.op("Sub", b.along("Unsqueeze", own, [1, 3]), b.along("Unsqueeze", seen, [1, 2]))
        if not is_marked(node.proto, COUNTS_SLOTS):
            positions = b.op("Mul", b.op("Sub", own, 1), b.op("Cast", b.op("Greater", own, 0), to=TensorProto.INT64))
    if window := window_of(node.proto):
        biases.append(e.hide(b.op("Less", distance, window)))

    if node.get("do_rotary"):
        given: Tensor | None = node.input(9) or (context.signature.positions if "positions" in lengths.guards else None)
        cos, sin = (b.along("Unsqueeze", b.op("Gather", node.input(i), given or positions), [2]) for i in (7, 8))
        dims, interleaved = 2 * e.fixed(node.required(7), -1), bool(node.get("rotary_interleaved"))
        query, key = (b.rotate(x, cos, sin, dims, size, interleaved) for x in (query, key))
    query, key, value = (b.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (query, key, value))
    key, value = (e.append(_past(context, node.input(i)), x) for i, x in ((3, key), (4, value)))
    sinks = ""
    if node.input(11):
        rows = [b.along("Unsqueeze", e.size(each), [0]) for each in (context.signature.batch, heads, new, 1)]
        sinks = b.op("Expand", b.op("Reshape", node.input(11), [1, heads, 1, 1]), b.op("Concat", *rows, axis=0))
    e.finish(e.merged(e.attend((query, key, value), heads, kv_heads, size, biases, sinks)), key, value)


def _past(context: Context, tensor: Tensor | None) -> Tensor | None:
    """Without a cache, a past input is only room to write in."""
    return None if context.past == 0 else tensor
