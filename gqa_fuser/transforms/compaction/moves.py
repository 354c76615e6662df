"""The nodes that move tokens within their rows, and taking them out of a model again."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.emit.guards import after_guards
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.emit.reordering import stable_places
from gqa_fuser.graph.edit import merged
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model

SUFFIX = "/compact"  # of a tensor's name while its tokens are moved


class Moves:
    """A stable permutation of each row's new tokens. The places count through the rows, end to end."""

    def __init__(self, inputs: StepInputs, nodes: Iterable[Node]) -> None:
        self._inputs = inputs
        self._b = inputs.b
        self._valid_bs = after_guards(inputs, inputs.valid_bs, nodes)

    @functools.cached_property
    def _within_row_bs(self) -> str:
        """The place of each token once the unpadded ones come first."""
        return stable_places(self._b, self._valid_bs, self._inputs.counter_s)

    @property
    def back_bs(self) -> str:
        return self._b.op("Add", self._within_row_bs, self._inputs.row_starts_b1)

    @property
    def forth_bs(self) -> str:
        places_bs = self._b.op("Add", self._inputs.row_starts_b1, self._inputs.counter_s)
        return self._b.op("ScatterElements", places_bs, self._within_row_bs, places_bs, axis=1)

    def move(self, source: str, like: Tensor, places_bs: str, result: str) -> None:
        b = self._b
        others = (self._inputs.facts[like].shape or (None,) * 3)[2:]
        rows = b.op("Flatten", source, axis=2) if len(others) == 1 else b.op("Reshape", source, [-1, *others])
        b.node("Gather", [rows, places_bs], [result])


def without_moves(facts: Facts) -> Model:
    """A model that was fused with compact padding, as what its layers stand for. They can then be read, and not run.

    It stays as it is if its moves are not all found. Its record then still counts them, and its layers are refused.
    """
    model = facts.index.model
    own = facts.fusion
    if own is None or not own.moves:
        return model
    moves = {node: source for node in facts.index.nodes() if (source := _moved_by(facts, node))}
    if len(moves) != own.moves:
        return model
    keeps_the_result = {node for node, source in moves.items() if source.name.endswith(SUFFIX) or node.output.is_output}
    pairs = [
        (source, node.output) if node in keeps_the_result else (node.output, source) for node, source in moves.items()
    ]
    stripped = merged(facts.index, moves, dict(pairs))
    return stripped.renamed({old.name: new.name for old, new in pairs}).annotated(moves=0)


def _moved_by(facts: Facts, node: Node) -> Tensor | None:
    """If the node gathers a tensor's tokens at places that follow from the mask alone, that tensor."""
    signature = facts.signature
    if node.op != "Gather" or node.get("axis", 0) or facts.reads(node.required(1)) != {signature.mask}:
        return None
    flattening = node.required(0).producer
    if flattening is None or flattening.op not in ("Flatten", "Reshape"):
        return None
    source = flattening.required(0)
    is_by_token = facts[node.required(1)].shape == (signature.batch, signature.new)
    return source if is_by_token and facts[source].shape == facts[node.output].shape else None
