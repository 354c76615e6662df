"""Find the RMS norms and the activation functions of a model, each with as many nodes as it can replace."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW, lengths_in
from gqa_fuser.analysis.size import Size, substitute, symbols
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.cleanup.norms.normal_form import (
    ARITHMETIC,
    COPIES,
    NORMS,
    ROUNDING,
    SIGMOIDS,
    SUMS,
    Factor,
    Form,
    FormReader,
    X,
    fits,
    power_of,
)
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import Array

_ANCHORS = SUMS | NORMS | SIGMOIDS
_FARTHEST_SOURCE = 7  # how many nodes before a reduction or a sigmoidal to look for x
_SLOPE = math.sqrt(2 / math.pi)
# GELU is x / 2 * (1 + f(polynomial of x)). For each f: the fused operator, and the polynomial's coefficients.
_GELUS = {
    "Erf": (MS + "Gelu", (0, math.sqrt(0.5), 0, 0, 0)),
    "Tanh": (MS + "FastGelu", (0, _SLOPE, 0, 0.044715 * _SLOPE, 0)),
}


@dataclass(frozen=True)
class RmsNorm:
    weight: Array
    epsilon: float


@dataclass(frozen=True)
class Activation:
    op: str
    attributes: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FunctionMatch:
    source: Tensor
    result: Tensor
    function: RmsNorm | Activation
    nodes: tuple[Node, ...]  # the nodes from `source` to `result`

    @property
    def savings(self) -> int:
        """How many nodes the fusion would remove, which are those that nothing else needs."""
        going = {self.nodes[-1]}
        for node in reversed(self.nodes):
            if not node.output.is_output and going.issuperset(node.output.consumers):
                going.add(node)
        return len(going)


def find_functions(facts: Facts, scope: Scope, used: Container[Tensor]) -> Iterator[FunctionMatch]:
    taken: set[Node] = set()
    matches_from = functools.cache(lambda source: list(_matches(facts, source)))  # neighbours share most sources
    for anchor in scope.leaves():
        if anchor.op in _ANCHORS and anchor not in taken and facts.is_data(anchor.output):
            matches = [found for source in _sources(facts, anchor) for found in matches_from(source)]
            matches = [found for found in matches if found.result in used]
            own = [found for found in matches if anchor in found.nodes and taken.isdisjoint(found.nodes)]
            if own:
                best = max(own, key=lambda found: found.savings)
                taken.update(node for node in best.nodes if node.op not in COPIES)
                yield best


def _sources(facts: Facts, anchor: Node) -> list[Tensor]:
    """The tensors that may be the function's x, nearest first. Each has a known shape and cannot be empty."""
    found = dict.fromkeys([anchor.required(0)], 0)
    for tensor in (queue := list(found)):
        node = tensor.producer
        if node and node.scope is anchor.scope and node.op in ARITHMETIC and found[tensor] < _FARTHEST_SOURCE:
            earlier = [each for each in dict.fromkeys(facts.data_inputs(node)) if each not in found]
            found |= dict.fromkeys(earlier, found[tensor] + 1)
            queue += earlier
    return [tensor for tensor in found if tensor.scope is anchor.scope and _has_channels(facts, tensor)]


def _has_channels(facts: Facts, tensor: Tensor) -> bool:
    info = facts[tensor]
    if info.dtype not in HALVES | {TensorProto.FLOAT} or not info.is_sized or not info.dims:
        return False
    return isinstance(info.dims[-1], int) and not any(map(_can_be_empty, info.dims))


def _can_be_empty(dim: Size) -> bool:
    """True if the dimension can be 0. A step has at least one row and one token, but may have no past or image."""
    least = substitute(dim, {name: int(name in (BATCH, NEW)) for name in symbols(dim)})
    return bool(lengths_in(dim)) or not isinstance(least, int) or least < 1


def _matches(facts: Facts, source: Tensor) -> Iterator[FunctionMatch]:
    info = facts[source]
    for result, form in FormReader(facts, source).forms():
        function = _as_norm(form, info.dims[-1], info.dtype) or _as_activation(form)
        if function and (facts[result].dtype, facts[result].shape) == (info.dtype, info.shape):
            yield FunctionMatch(source, result, function, _between(facts, source, result))


def _between(facts: Facts, source: Tensor, result: Tensor) -> tuple[Node, ...]:
    def earlier(tensor: Tensor) -> list[Tensor]:
        return facts.data_inputs(tensor.producer) if tensor.producer and tensor is not source else []

    tensors = reachable([result], earlier)
    return tuple(in_order({tensor.producer for tensor in tensors if tensor.producer and tensor is not source}))


def _times_x(form: Form, exponent: float) -> list[tuple[Factor, Array]]:
    """The terms that are x times one atom to that power."""
    others = [(dict(powers - power_of(X)), factor) for powers, factor in form.items() if power_of(X) < powers]
    return [(next(iter(rest)), factor) for rest, factor in others if list(rest.values()) == [exponent]]


def _as_norm(form: Form, width: int, dtype: int) -> RmsNorm | None:
    for atom, weight in _times_x(form, -0.5):
        if len(form) == 1 and atom.kind == "squares_plus_epsilon" and fits(weight, dtype):
            return RmsNorm(np.broadcast_to(weight, width), atom.parameters[0])
    return None


def _as_activation(form: Form) -> Activation | None:
    for atom, factor in _times_x(form, 1):
        if len(form) == 1 and atom.kind == "Sigmoid" and _is_close(factor, 1):
            offset, slope, *higher = atom.parameters
            if slope > 0 and not offset and not any(higher):
                return Activation(MS + "QuickGelu", {"alpha": slope})
        if len(form) == 2 and atom.kind in _GELUS and _is_close(factor, 0.5):
            op, argument = _GELUS[atom.kind]
            if _is_close(form.get(power_of(X), 0), 0.5) and _is_close(atom.parameters, argument):
                return Activation(op)
    return None


def _is_close(found: object, wanted: object) -> bool:
    return bool(np.allclose(np.asarray(found), np.asarray(wanted), rtol=ROUNDING, atol=0))
