"""Sizes that the graph's own operators require to agree, whatever the inputs are declared as."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.analysis.size import Size, symbols
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.index import Node, Tensor

Pair = tuple[Size, Size]

_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Where"})


def summed_together(facts: Facts) -> Iterator[Pair]:
    """The two lengths that each product sums over. They never broadcast, so any run that succeeds has them equal."""
    for node in facts.index.main.leaves():  # a node in a branch may not run
        if node.op == "MatMul":
            left, right = (facts[tensor].shape for tensor in (node.required(0), node.required(1)))
            if left and right:
                yield from _differing(left[-1:], right[-2:-1] or right)


def per_token_axes(facts: Facts) -> dict[Tensor, int]:
    """Float inputs besides the tokens that have an entry for each new token, each with that axis.

    Such an axis is joined or combined with the tokens', as the hidden states of a draft head are.
    """
    signature = facts.signature
    if isinstance(signature.new, int):
        return {}
    others = [state.input for state in signature.of_kind(StateKind.RECURRENT)]
    others += [tensor for tensor, role in signature.roles.items() if role is Role.UNKNOWN]
    others = [tensor for tensor in others if facts[tensor].dtype in FLOATS and tensor is not signature.tokens]
    if not others:
        return {}
    pairs = [pair for node in facts.index.nodes() for pair in _lined_up(facts, node) if signature.new in pair]
    like_new = {signature.new, *(size for pair in pairs for size in pair if symbols(size))} - {signature.batch}
    axes = {tensor: [size in like_new for size in facts[tensor].shape or ()] for tensor in others}
    return {tensor: flags.index(True) for tensor, flags in axes.items() if any(flags)}


def _lined_up(facts: Facts, node: Node) -> Iterator[Pair]:
    """The sizes of activations that lie on one axis in an elementwise node or, but for its own axis, in a Concat."""
    if node.op != "Concat" and node.op not in _ELEMENTWISE:
        return
    shapes = [list(shape) for shape in (facts[tensor].shape for tensor in facts.data_inputs(node)) if shape]
    if node.op == "Concat":
        for shape in shapes:
            del shape[node.get("axis", 0) % len(shape)]
    for shape in shapes[1:]:
        yield from _differing(reversed(shapes[0]), reversed(shape))


def _differing(first: Iterable[Size | None], second: Iterable[Size | None]) -> Iterator[Pair]:
    for one, other in zip(first, second, strict=False):
        if one is not None and other is not None and one != other:
            yield one, other
