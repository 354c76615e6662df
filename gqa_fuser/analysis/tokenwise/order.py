"""Whether a node does the same for each new token, wherever in its row the token stands."""

from __future__ import annotations

from collections.abc import Mapping

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import NEW
from gqa_fuser.analysis.size import symbols
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise.marks import Mark, Marks, Span, unsafe
from gqa_fuser.analysis.tokenwise.trace import apply_rule
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS, ROTARY, SCATTERS

# They keep tokens apart, and yet what they give depends on a token's place.
_BY_PLACE = {"Trilu", MS + "Trilu", "Dropout", "Pad", "GatherElements", "GatherND", *ROTARY, *SCATTERS}
_BY_AXIS = {"Concat", "Slice"}  # their rules let them add or drop tokens


def varies_by_token(facts: Facts, tensor: Tensor) -> bool:
    """Whether it may have an entry for each token. Any other tensor is the same for all of a row."""
    shape = facts[tensor].shape
    return shape is None or any(dim is None or NEW in symbols(dim) for dim in shape)


def follow_tokens(facts: Facts, node: Node, marks: Mapping[Tensor, Mark]) -> dict[Tensor, Mark]:
    """Where the tokens are in each output, given where they are in each input that varies by token.

    Raises Refuse unless reordering the tokens of those inputs just reorders the outputs.
    """
    if node.op in _BY_PLACE or node.bodies or node.decomposition is not None:
        raise unsafe("may depend on the order of the tokens")
    if node.op in _BY_AXIS and not _axes_of(facts, node).isdisjoint(_axes_in(marks)):
        raise unsafe("works along the tokens or the batch")
    affected = {tensor: Affected(frozenset([mark])) for tensor, mark in marks.items()}
    results = apply_rule(Visit(node, facts, _NothingCleared(), affected))
    found = {}
    for tensor in filter(None, node.outputs):
        own = results[tensor].marks if tensor in results else frozenset()
        if len(own) != 1 or not _holds_the_new_tokens(facts, tensor, *own):
            raise unsafe("does not give one result for each token")
        (found[tensor],) = own
    return found


def _axes_of(facts: Facts, node: Node) -> set[int]:
    rank = len(facts[node.output].shape or ())
    axes = [node.get("axis")] if node.op == "Concat" else [axis for axis, *_ in facts.slices(node)]
    return {axis % rank for axis in axes} if axes and rank else set(range(rank))


def _axes_in(marks: Mapping[Tensor, Mark]) -> set[int]:
    return {axis for mark in marks.values() for axis in mark.axes}


def _holds_the_new_tokens(facts: Facts, tensor: Tensor, mark: Mark) -> bool:
    """On one axis, with no other that is as long as they are."""
    if mark.span is not Span.LATEST or mark.token is None or mark.token.size != facts.signature.new:
        return False
    dims = facts[tensor].shape
    others = [dim for axis, dim in enumerate(dims or ()) if axis != mark.token.axis]
    return dims is not None and not any(dim is None or NEW in symbols(dim) for dim in others)


class _NothingCleared:
    def is_at_padding(self, node: Node, tensor: Tensor, truth: bool, mark: Mark, dims: Shape) -> bool:
        return False

    def after_hiding(self, tensor: Tensor, marks: Marks) -> Marks:
        return marks

    def hides_keys(self, layer: Node) -> bool:
        return False

    def weighs_no_padding(self, tensor: Tensor) -> bool:
        return False
