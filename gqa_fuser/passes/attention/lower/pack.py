"""The operator's query, key and value, with their projections packed into one or taken apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.graph.edit import displaced
from gqa_fuser.graph.weights import Array
from gqa_fuser.passes.attention.block import AttentionBlock, Parameter, Projection
from gqa_fuser.passes.attention.lower.plan import Plan
from gqa_fuser.passes.attention.lower.store import Store
from gqa_fuser.passes.attention.lower.views import as_tokens, converted, is_range, selected, take
from gqa_fuser.passes.inputs import Inputs

Part = tuple[Projection, Sequence[int]]  # some output channels of a projection


@dataclass(frozen=True)
class Operands:
    """Each is [batch, new, channels]. `packed` holds all three, if one tensor does."""

    query: str
    key: str
    value: str
    packed: str = ""


def build_operands(inputs: Inputs, store: Store, plan: Plan) -> Operands:
    block, b, facts = plan.block, inputs.b, inputs.facts
    operands, projections = block.operands, block.projections
    widths = [len(operand.columns) for operand in operands]
    columns = [column for operand in operands for column in operand.columns]
    first = operands[0]
    shared = len({(operand.tensor, operand.arrangement) for operand in operands}) == 1
    direct = bool(projections) and all(
        operand.tensor is projection.output
        and operand.arrangement.is_flat
        and operand.arrangement.width == projection.width
        for operand, projection in zip(operands, projections, strict=True)
    )
    # Rebuild a shared projection only when nothing else needs the old one, or its weights would be there twice.
    rebuilt = shared and direct and sorted(columns) == list(range(first.arrangement.width))

    def tokens(name: str) -> str:
        flat = as_tokens(inputs, first.tensor, first.arrangement, name)
        return converted(inputs, flat, facts[first.tensor].dtype, block.dtype)

    packed = ""
    if rebuilt and not plan.form.packed_qkv:
        apart = [_project(inputs, store, [(projections[0], operand.columns)]) for operand in operands]
        return Operands(*(_as_tokens(inputs, block, name, width) for name, width in zip(apart, widths, strict=True)))
    if rebuilt and not is_range(columns):
        packed = tokens(_project(inputs, store, [(projections[0], columns)]))
    elif shared and plan.form.packed_qkv:
        packed = take(b, tokens(first.tensor.name), columns, first.arrangement.width)
    elif plan.form.packed_qkv and len(distinct := list(dict.fromkeys(projections))) > 1:
        joined = _project(inputs, store, [(projection, range(projection.width)) for projection in distinct])
        parts = b.split(joined, [p.width for p in distinct], [p.output.name for p in distinct])
        if direct and len(parts) == 3 and all(operand.is_whole for operand in operands):
            query, key, value = (selected(inputs, operand, block.dtype) for operand in operands)
            return Operands(query, key, value, _as_tokens(inputs, block, joined, sum(widths)))
    if packed:
        query, key, value = b.split(packed, widths)
        return Operands(query, key, value, packed)
    # Without a past, an operand can itself be a present, which the operator is about to take over.
    names = {cache.present: displaced(cache.present.name) for cache in block.caches if cache.present}
    return Operands(*(selected(inputs, each, block.dtype, names.get(each.tensor, "")) for each in operands))


def _as_tokens(inputs: Inputs, block: AttentionBlock, name: str, width: int) -> str:
    """The output of a new projection, which has the leading axes of the old one."""
    info, signature = inputs.facts[block.query.tensor], inputs.signature
    if info.dims[:-1] != (signature.batch, signature.new):
        name = inputs.b.op("Reshape", name, inputs.shape([signature.batch, -1, width]))
    return converted(inputs, name, info.dtype, block.dtype)


def _project(inputs: Inputs, store: Store, parts: Sequence[Part]) -> str:
    """A projection like the first part's, whose output channels are those of all the parts."""
    model, width = parts[0][0], sum(len(columns) for _, columns in parts)
    names = {
        parameter.tensor: _joined(inputs, store, [(p.parameters[i], p.width, columns) for p, columns in parts])
        for i, parameter in enumerate(model.parameters)
    }
    for node in model.nodes:
        made = inputs.b.copy(node.proto, [names.get(t, t.name) if t else "" for t in node.inputs])
        names[node.output] = made.output[0]
        for attribute in made.attribute:
            if attribute.name == "N":
                attribute.i = width
    return names[model.output]


def _joined(inputs: Inputs, store: Store, parts: Sequence[tuple[Parameter, int, Sequence[int]]]) -> str:
    first, first_width, _ = parts[0]
    facts, weights = inputs.facts, inputs.facts.index.model.weights
    dtype, dims = facts[first.tensor].dtype, facts[first.tensor].dims
    if all(facts[p.tensor].is_static and facts[p.tensor] == facts[first.tensor] for p, _, _ in parts) and not dims:
        return first.tensor.name  # one scale or zero point for all
    width = sum(len(columns) for _, _, columns in parts)
    if first.axis == -1:
        shape = [*dims[:-1], width]
    else:
        shape = [width, *dims[1:]] if dims[0] == first_width else [math.prod(dims) // first_width * width]

    def compute() -> Array:
        result, done = None, 0
        for parameter, whole, columns in parts:
            stored = parameter.tensor.stored
            assert stored is not None
            array = weights.array(stored)
            if first.axis == 0:
                by_channel = array.reshape(whole, -1)
            else:
                by_channel = np.broadcast_to(array, (*array.shape[:-1], whole)).reshape(-1, whole).T
            if result is None:
                result = np.empty((width, by_channel.shape[1]), array.dtype, order="C" if first.axis == 0 else "F")
            chosen = slice(columns[0], columns[0] + len(columns)) if is_range(columns) else list(columns)
            result[done : done + len(columns)] = by_channel[chosen]
            done += len(columns)
        assert result is not None
        return result if first.axis == 0 else result.T

    key = tuple((parameter, tuple(columns)) for parameter, _, columns in parts)
    return store.add(key, f"{first.tensor.name}/{'packed' if width >= first_width else 'part'}", dtype, shape, compute)
