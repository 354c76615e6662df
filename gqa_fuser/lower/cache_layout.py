"""Give the caller the cache that the original gave, where the kernel keeps another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.reordering import counter, flattened, slot_rows, stable_order
from gqa_fuser.emit.shims import Shims
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.fusion import Shim, Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, RESHAPES
from gqa_fuser.runtime.gqa import Gqa


def kept_presents(node: Node) -> list[tuple[int, Tensor]]:
    """The node's presents that leave the operators, each with 0 for the keys and 1 for the values."""
    presents = [(side, present) for side, present in enumerate(node.outputs[1:3]) if present]
    return [(side, each) for side, each in presents if each.is_output or len(_kv_readers(each)) < len(each.consumers)]


def _kv_readers(present: Tensor) -> list[Node]:
    return [node for node in present.consumers if node.op == GQA]


def _restore_order(shims: Shims, layers: Sequence[Node]) -> None:
    """For layers of one scope whose kernel keeps each row's tokens at its front.

    Each past is compacted by the mask of this step, whatever happened to it before. Each present is spread out again,
    with the row's first token in the padded slots, where some kernels leave values that are not finite.
    """
    scope = layers[0].scope
    inputs = shims.inputs(scope)
    b = inputs.b
    operators = {node: Gqa.read(node) for node in layers}
    first = operators[layers[0]].past_key
    assert first
    length = inputs.axis(first, 2)
    longest = b.op("Where", b.op("Less", length, inputs.width), inputs.width, length)
    batch = inputs.size(inputs.signature.batch)
    spare = b.concat([inputs.axis(inputs.signature.mask, 0), b.op("Sub", longest, inputs.width)], axis=0)
    spare_bn = b.op("Expand", 0, spare)  # the slots of a shared buffer that the mask does not reach
    # Waiting for the lengths, which have passed the guards, lets those name the cause of a wrong call.
    zero = b.op("Mul", b.op("ReduceSum", _wide_lengths(b, operators[layers[0]]), keepdims=0), 0)
    ones_bm = b.op("Add", b.concat([inputs.ones_bt, spare_bn], axis=1), zero)
    order_bp = b.op("Slice", stable_order(b, ones_bm, counter(b, longest)), [0], length, [1])
    sources_bp = b.op("Where", b.op("Less", order_bp, length), order_bp, 0)
    places_bm = b.op("Mul", b.op("Sub", b.op("CumSum", ones_bm, 1), 1), ones_bm)

    def rows(slots_bt: str, heads: int, own_length: str) -> str:
        """In a shape that is taken from the cache's, so that the result's can be derived."""
        return b.op(
            "Reshape",
            slot_rows(inputs, slots_bt, heads, own_length),
            b.op("Concat", batch, [heads], own_length, axis=0),
        )

    readers: dict[Tensor, list[Node]] = {}
    for node, gqa in operators.items():
        for past in filter(None, (gqa.past_key, gqa.past_value)):
            is_borrowed = past.producer is not None and past.producer.op == GQA
            if not is_borrowed and inputs.past != 0:
                readers.setdefault(past, []).append(node)
    for past, nodes in readers.items():
        rows_bgp = rows(sources_bp, operators[nodes[0]].kv_num_heads, length)
        b.node("Gather", [flattened(b, past), rows_bgp], [shims.before(nodes, past, scope)])

    kernels_length = ""
    for node, gqa in operators.items():
        for _, present in kept_presents(node):
            compact = shims.after(present, _kv_readers(present))
            kernels_length = kernels_length or b.op("Gather", b.op("Shape", compact), [2])
            rows_bgm = rows(places_bm, gqa.kv_num_heads, kernels_length)
            b.node("Gather", [flattened(b, compact), rows_bgm], [present.name])


def _wide_lengths(b: Builder, gqa: Gqa[Tensor]) -> str:
    """seqlens_k as int64. The cast to int32 runs on WebGPU's device, from which its result would be read back."""
    assert gqa.seqlens_k
    cast = gqa.seqlens_k.producer
    return b.cast(cast.required(0) if cast and cast.op == "Cast" else gqa.seqlens_k, TensorProto.INT64)


def _restore_later_slots(shims: Shims, node: Node) -> None:
    """For a static cache. The kernel clears the slots after the new tokens, so only its new rows go into the past."""
    inputs = shims.inputs(node.scope)
    b = inputs.b
    gqa = Gqa.read(node)
    pasts = (gqa.past_key, gqa.past_value)
    firsts_b = b.op("Sub", b.cast(gqa.seqlens_k, TensorProto.INT64), inputs.size(inputs.signature.new - 1))
    slots_bs = b.op("Add", b.op("Reshape", firsts_b, [-1, 1]), inputs.counter_s)
    for side, present in kept_presents(node):
        past = pasts[side]
        rows_bgs = slot_rows(inputs, slots_bs, gqa.kv_num_heads, inputs.axis(past, 2))
        new_bgsd = b.op("Gather", flattened(b, shims.after(present, _kv_readers(present))), rows_bgs)
        written = b.op("ScatterND", flattened(b, past), b.along("Unsqueeze", rows_bgs, [3]), new_bgsd)
        b.node("Reshape", [written, b.op("Shape", past)], [present.name])


def find_restoring(facts: Facts) -> Iterator[Shim]:
    """The shims that `_restore_order` made, whatever their tensors are called now."""
    for node in facts.fused.layers:
        if not facts.fused.has(node, Trait.RESTORES_CACHE) or facts.fused.has(node, Trait.STATIC):
            continue
        gqa = Gqa.read(node)
        for past in filter(None, (gqa.past_key, gqa.past_value)):
            if source := _gathered_from(facts, past.producer):
                yield Shim(node.scope.branch, source.name, past.name, keeps_result=False)
        for _, present in kept_presents(node):
            readers = [reader for each in present.consumers if each.op in RESHAPES for reader in each.output.consumers]
            for reader in (reader for reader in readers if _gathered_from(facts, reader) is present):
                yield Shim(node.scope.branch, present.name, reader.output.name, keeps_result=True)


def _gathered_from(facts: Facts, node: Node | None) -> Tensor | None:
    """If the node gathers a tensor's rows in an order that the mask gives, that tensor."""
    if node is None or node.op != "Gather" or facts.signature.mask not in facts.reads(node.required(1)):
        return None
    flattening = node.required(0).producer
    return flattening.required(0) if flattening and flattening.op in RESHAPES else None


def restore(shims: Shims, layers: Sequence[Node]) -> None:
    fused = shims.facts.fused
    compact = [node for node in layers if not fused.has(node, Trait.STATIC)]
    if compact:
        _restore_order(shims, compact)
    for node in (node for node in layers if node not in compact):
        _restore_later_slots(shims, node)
