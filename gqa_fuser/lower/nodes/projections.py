"""A new projection whose output channels are some of those of old ones. Its weights are computed when they are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import NAMES_JOINED_BY
from gqa_fuser.graph.weights import Array, Weights
from gqa_fuser.ir.block import Parameter, Projection
from gqa_fuser.lower.nodes.store import SharedConstants
from gqa_fuser.lower.nodes.views import is_range


@dataclass(frozen=True)
class ProjectionSlice:
    """Some output channels of a projection."""

    projection: Projection
    columns: Sequence[int]


def project(inputs: StepInputs, store: SharedConstants, parts: Sequence[ProjectionSlice]) -> str:
    """A projection like the first part's, whose output channels are those of all the parts."""
    pattern = parts[0].projection
    names = {}
    for number, parameter in enumerate(pattern.parameters):
        names[parameter.tensor] = _joined_parameter(inputs.facts, store, parts, number)
    for number, node in enumerate(pattern.nodes):
        arguments = [names.get(tensor, tensor) if tensor else None for tensor in node.inputs]
        label = NAMES_JOINED_BY.join(part.projection.nodes[number].label for part in parts)
        names[node.output] = inputs.b.copy(node, arguments, name=f"{label}{NAMES_JOINED_BY}gqa_fuser", N=_width(parts))
    return names[pattern.output]


def _width(parts: Sequence[ProjectionSlice]) -> int:
    return sum(len(part.columns) for part in parts)


def _joined_parameter(facts: Facts, store: SharedConstants, parts: Sequence[ProjectionSlice], number: int) -> str:
    parameters = [part.projection.parameters[number] for part in parts]
    first = parameters[0]
    info = facts[first.tensor]
    if info.is_static and not info.dims and all(facts[each.tensor] == info for each in parameters):
        return first.tensor.name  # one scale or zero point for all
    old_width = parts[0].projection.width
    width = _width(parts)
    key = tuple((parameter, tuple(part.columns)) for parameter, part in zip(parameters, parts, strict=True))
    joined = NAMES_JOINED_BY.join(dict.fromkeys(each.tensor.name for each in parameters))
    stem = f"{joined}/{'packed' if width >= old_width else 'part'}"
    compute = functools.partial(_joined_values, facts.index.model.weights, parts, parameters)
    return store.add(key, stem, info.dtype, _shape(first, info.dims, old_width, width), compute)


def _shape(parameter: Parameter, dims: Sequence[int], old_width: int, width: int) -> list[int]:
    if parameter.axis == -1:
        return [*dims[:-1], width]
    if dims[0] == old_width:
        return [width, *dims[1:]]
    return [math.prod(dims) // old_width * width]  # it is stored flat


def _joined_values(weights: Weights, parts: Sequence[ProjectionSlice], parameters: Sequence[Parameter]) -> Array:
    """The values of a joined parameter. They are filled a part at a time, in the order in which they are written."""
    channels_first = parameters[0].axis == 0
    result = None
    done = 0
    for part, parameter in zip(parts, parameters, strict=True):
        by_channel = _by_channel(weights, parameter, part.projection.width)
        if result is None:
            shape = (_width(parts), by_channel.shape[1])
            result = np.empty(shape, by_channel.dtype, order="C" if channels_first else "F")
        count = len(part.columns)
        chosen = slice(part.columns[0], part.columns[0] + count) if is_range(part.columns) else list(part.columns)
        result[done : done + count] = by_channel[chosen]
        done += count
    assert result is not None
    return result if channels_first else result.T


def _by_channel(weights: Weights, parameter: Parameter, width: int) -> Array:
    """A parameter's values as [output channels, everything else]."""
    stored = parameter.tensor.stored
    assert stored is not None
    array = weights.array(stored)
    if parameter.axis == 0:
        return array.reshape(width, -1)
    return np.broadcast_to(array, (*array.shape[:-1], width)).reshape(-1, width).T
