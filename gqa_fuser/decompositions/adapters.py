"""Recognise the adapters: nodes that `lower` puts around a GroupQueryAttention node to fit an export's layer to it.

They pad narrow values, absorb the matrices of latent attention, turn the export's mask into a bias, and take the
lengths from the indices at which a static cache was written. Each is known by its nodes and not by a name, so renaming
does no harm. Casts and copies between the nodes are passed over, since later passes add and remove them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.runtime.gqa import Gqa

_COPIES = ("Cast", "Identity")
LOWEST_HALF = -6e4  # conversion to half precision clips a mask at about this
_RANK = 4  # of a cache: [batch, KV heads, slots, head size]
_SLOTS = 2  # its axis of slots
_TENSOR_SCATTER_SINCE = 24


def changed(what: str) -> Refuse:
    """The refusal for an adapter whose nodes are not those that gqa-fuser wrote."""
    advice = "Use the model as gqa-fuser wrote it, or the original export"
    return Refuse(Code.OPERATOR_FORM, f"GroupQueryAttention whose {what} another tool has changed. {advice}")


def uncast(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a copy, in any type."""
    while (node := tensor.producer) and node.op in _COPIES:
        tensor = node.required(0)
        if node.get("to") in HALVES and tensor.producer and _clips_for_half_precision(tensor.producer):
            tensor = tensor.producer.required(0)
    return tensor


def _clips_for_half_precision(node: Node) -> bool:
    """True for the Max by which --precision keeps a mask finite before it casts it."""
    lowest = node.required(1).stored if node.op == "Max" and len(node.reads) == 2 else None
    return lowest is not None and not lowest.dims and float(node.scope.index.model.weights.array(lowest)) < LOWEST_HALF


def made_by(tensor: Tensor | None, *ops: str) -> Node | None:
    """The first node of a chain that ends in the tensor. `ops` run from the tensor back, along first inputs."""
    node = None
    for op in ops:
        node = uncast(tensor).producer if tensor else None
        if node is None or node.op != op:
            return None
        tensor = node.input(0)
    return node


def _readers(tensor: Tensor) -> Iterator[Node]:
    for node in dict.fromkeys(tensor.consumers):
        if node.op in _COPIES:
            yield from _readers(node.output)
        elif tensor in node.value_reads:
            yield node


def _followed_by(tensor: Tensor, *ops: str) -> list[Node]:
    """The chain of these operators that starts at the tensor. Empty unless each is the only reader of the last."""
    chain = []
    for op in ops:
        readers = list(_readers(tensor))
        if [node.op for node in readers] != [op]:
            return []
        chain += readers
        tensor = readers[0].output
    return chain


def _renamed(tensor: Tensor) -> Tensor:
    """The model's output that this tensor is copied to, or else the tensor itself."""
    copies = [node.output for node in tensor.consumers if node.op == "Identity"]
    return copies[0] if len(copies) == len(tensor.consumers) == 1 else tensor


def _constant(facts: Facts, node: Node, position: int) -> float | None:
    """The value of the node's input at that position, if it is one constant number."""
    tensor = node.input(position)
    return facts.scalar(uncast(tensor)) if tensor else None


# The export's own mask


@dataclass(frozen=True)
class BlindFix:
    """Nodes that give a token which sees no key what the export gave it."""

    result: Tensor
    averages: bool  # the mean of some values, and not zeros


def _from_maxima(tensor: Tensor | None, *ops: str) -> bool:
    """True if these operators make the tensor from maxima, in either spelling of `StepInputs.largest`."""
    picked = made_by(tensor, *ops, "GatherElements")
    return bool(made_by(picked.input(1), "ArgMax") if picked else made_by(tensor, *ops, "ReduceMax"))


def find_blind_fix(facts: Facts, node: Node) -> BlindFix:
    chain = _followed_by(node.output, "Reshape", "Where", "Reshape")
    if not chain or not _from_maxima(chain[1].input(0), "Transpose", "Greater"):
        raise changed("handling of tokens that see no key")
    return BlindFix(chain[2].output, averages=_constant(facts, chain[1], 2) != 0)


def find_own_bias(facts: Facts, bias: Tensor, is_verbatim: bool) -> Tensor:
    """What the export's mask makes of scores of zero, from the operator's attention_bias."""
    if not is_verbatim:
        bias = _unexpanded(bias)
    floored = _unfloored(facts, bias)
    if floored is None:
        raise changed("attention_bias")
    shift = made_by(floored, "Sub")
    if shift and _from_maxima(shift.input(1), "Where", "Greater"):
        floored = shift.required(0)
    if not is_verbatim:
        return floored
    cut = made_by(floored, "Slice")  # to the slots of a static cache that are in use
    return _before_the_verbatim_steps(facts, cut.required(0) if cut else floored)


def find_checked_bias(facts: Facts, faults: Tensor) -> Tensor:
    """The same, from the guard that compares the export's mask with the plain one of a node that has no bias."""
    pending = [faults]
    seen = {faults}
    while pending:
        node = pending.pop(0).producer
        if node and node.op == "Not" and (either := made_by(node.input(0), "Or")):
            shows = made_by(either.input(0), "And")
            if is_zero := made_by(shows.input(1) if shows else None, "Equal"):
                return _before_the_verbatim_steps(facts, is_zero.required(0))
        fresh = [tensor for tensor in (node.reads if node else ()) if tensor not in seen]
        seen.update(fresh)
        pending += fresh
    raise changed("guard of the mask")


def _before_the_verbatim_steps(facts: Facts, bias: Tensor) -> Tensor:
    own = _unexpanded(bias)
    return _unfloored(facts, own) or own


def _unexpanded(bias: Tensor) -> Tensor:
    expand = made_by(bias, "Expand")
    if expand is None:
        raise changed("attention_bias")
    return expand.required(0)


def _unfloored(facts: Facts, bias: Tensor) -> Tensor | None:
    """x, if the bias is Where(x < a, b, x) with constants a and b."""
    where = made_by(bias, "Where")
    less = made_by(where.input(0) if where else None, "Less")
    if where is None or less is None or uncast(less.required(0)) is not uncast(where.required(2)):
        return None
    return None if None in (_constant(facts, less, 1), _constant(facts, where, 1)) else less.required(0)


@dataclass(frozen=True)
class OwnMask:
    """The export's mask: scores + bias or, with a condition, Where(condition, scores, bias) in either order."""

    bias: Tensor
    condition: Tensor | None = None
    shows_where_true: bool = True


def as_own_mask(facts: Facts, bias: Tensor) -> OwnMask:
    """Takes out the zero that stood for the scores, so that lowering the layer again adds no node."""
    while (cast := bias.producer) and cast.op in _COPIES and _loses_nothing(facts, cast):
        bias = cast.required(0)
    if bias.producer and bias.producer.op == "Cast":  # its rounding is part of the mask
        return OwnMask(bias)
    added = made_by(bias, "Add")
    if added and 0 in (zeros := [_constant(facts, added, position) for position in (0, 1)]):
        return OwnMask(added.required(1 - zeros.index(0)))
    where = made_by(bias, "Where")
    if where and 0 in (arms := [_constant(facts, where, position) for position in (1, 2)]) and None not in arms:
        return OwnMask(where.required(2 - arms.index(0)), where.required(0), shows_where_true=arms[0] == 0)
    return OwnMask(bias)


def _loses_nothing(facts: Facts, copy: Node) -> bool:
    before, after = facts[copy.required(0)].dtype, facts[copy.output].dtype
    return before == after or (before in HALVES and after == TensorProto.FLOAT)


# A static cache


@dataclass(frozen=True)
class Scatter:
    """The node by which the export wrote new tokens into a static cache."""

    op: str
    indices: Tensor
    order: tuple[int, ...] = tuple(range(_RANK))  # the cache is transposed so while it is written


def find_scatter(facts: Facts, gqa: Gqa[Tensor], new_size: int) -> Scatter:
    """Finds the export's write indices behind seqlens_k: each row's first index plus its new tokens, less one."""
    for_each_row = made_by(gqa.seqlens_k, "Sub", "Add", "Expand")
    if for_each_row is None:
        raise changed("seqlens_k")
    firsts = for_each_row.required(0)
    corner = made_by(firsts, "Reshape", "Slice")
    slots = corner.required(0) if corner else firsts
    new_dims = (facts.signature.batch, gqa.kv_num_heads, facts.signature.new, new_size)
    component = made_by(slots, "Gather")
    if corner and component and component.get("axis") == -1:
        indices = component.required(0)
        *leading, count = facts[indices].dims
        for order in itertools.permutations(range(_RANK)):
            addresses = [new_dims[axis] for axis in order[:count]] == leading
            if addresses and order.index(_SLOTS) == _constant(facts, component, 1):
                return Scatter("ScatterND", indices, order)
    if corner and len(facts[slots].dims) == _RANK:
        return Scatter("ScatterElements", slots)
    if facts.index.model.opset >= _TENSOR_SCATTER_SINCE and len(facts[firsts].dims) == 1:
        return Scatter("TensorScatter", firsts)
    raise Refuse(
        Code.OPERATOR_FORM,
        "GroupQueryAttention with a static cache whose indices do not show how it was written. Use the original export",
    )


# Narrow values


@dataclass(frozen=True)
class NarrowValues:
    """Values that are padded with zeros to the size of the keys. A KV reader has only the result."""

    result: Tensor
    new_bsgd: Tensor | None = None
    past: Tensor | None = None
    present: Tensor | None = None


def has_padded_values(gqa: Gqa[Tensor]) -> bool:
    owner = uncast(gqa.past_value).producer if gqa.past_value else None
    if owner and owner.op == GQA:
        return has_padded_values(Gqa.read(owner))
    return made_by(gqa.past_value, "Pad") is not None


def find_narrow_values(node: Node, context: Tensor, is_reader: bool) -> NarrowValues:
    gqa = Gqa.read(node)
    cut = _followed_by(context, "Reshape", "Slice", "Reshape")
    if cut and is_reader:
        return NarrowValues(cut[-1].output)
    new, past = made_by(gqa.value, "Reshape", "Pad"), made_by(gqa.past_value, "Pad")
    if not cut or new is None or past is None:
        raise changed("padding of the values")
    present = next((_renamed(each.output) for each in _channel_slices(node, 2)), None)
    return NarrowValues(cut[-1].output, new.required(0), past.required(0), present)


def _channel_slices(node: Node, output: int) -> list[Node]:
    """The nodes that take some channels of one of the operator's presents."""
    present = node.outputs[output] if output < len(node.outputs) else None
    slices = [each for each in (_readers(present) if present else ()) if each.op == "Slice"]
    return [each for each in slices if _is_along_channels(each)]


def _is_along_channels(node: Node) -> bool:
    axes = node.input(3)
    stored = axes.stored if axes else None
    return stored is not None and node.scope.index.model.weights.array(stored).tolist() == [-1]


# Latent attention


@dataclass(frozen=True)
class LatentPart:
    """One of the model's caches, which holds some channels of each token's row."""

    past: Tensor
    new_bsc: Tensor
    present: Tensor


@dataclass(frozen=True)
class Absorption:
    """Latent attention, whose key and value matrices are applied to the query and to the operator's output."""

    query_bhsd: Tensor
    key_matrices: Tensor  # [heads, key size, row width]
    value_matrices: Tensor  # [heads, leading channels of the row, value size]
    parts: tuple[LatentPart, ...]
    result: Tensor


def is_absorbed(gqa: Gqa[Tensor]) -> bool:
    is_one_row = gqa.key and gqa.value and uncast(gqa.key) is uncast(gqa.value) and gqa.kv_num_heads == 1
    return bool(is_one_row and made_by(gqa.query, "Reshape", "Transpose", "MatMul"))


def find_absorption(facts: Facts, node: Node, context: Tensor) -> Absorption:
    gqa = Gqa.read(node)
    keys = made_by(gqa.query, "Reshape", "Transpose", "MatMul")
    after = _followed_by(context, "Reshape", "Transpose", "Slice", "MatMul", "Transpose", "Reshape")
    slices = sorted(_channel_slices(node, 1), key=lambda each: _constant(facts, each, 1) or 0)
    pasts, news = (_joined(tensor, len(slices)) for tensor in (gqa.past_key, gqa.key))
    if keys is None or not after or not slices or not len(pasts) == len(news) == len(slices):
        raise changed("latent cache")
    parts = []
    for past, new, cut in zip(pasts, news, slices, strict=True):
        with_heads, without = made_by(past, "Unsqueeze"), _followed_by(cut.output, "Squeeze")
        if with_heads and without:
            parts.append(LatentPart(with_heads.required(0), new, _renamed(without[0].output)))
        else:
            parts.append(LatentPart(past, new, _renamed(cut.output)))
    return Absorption(keys.required(0), keys.required(1), after[3].required(1), tuple(parts), after[-1].output)


def _joined(tensor: Tensor | None, count: int) -> list[Tensor]:
    concat = made_by(tensor, "Concat") if count > 1 else None
    return concat.reads if concat else list(filter(None, [tensor]))
