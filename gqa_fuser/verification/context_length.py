"""Where a model's context ends: at the bound in its record, or at the end of a table of positions."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.files.config import Config
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA, LOOKUPS, MS
from gqa_fuser.runtime.gqa import Gqa

_COS_INPUTS = {MS + "RotaryEmbedding": 2, "RotaryEmbedding": 1}
_RESERVED_ROWS = 2  # some families number their first token 2


def past_known_bound(facts: Facts, length: int) -> str | None:
    """A reason not to run so many tokens, if they exceed a known bound.

    Some kernels would silently read past their table.
    """
    return next((f"past the model's context: {why}" for bound, why in _known_bounds(facts) if length > bound), None)


def context_of(facts: Facts) -> int | None:
    """The most tokens that the model is meant for, as far as it or its config says."""
    capacities = [state.length for state in facts.signature.static.values() if isinstance(state.length, int)]
    configured = Config.beside(facts.index.model.path).max_positions
    return min(filter(None, (configured, *capacities, *(bound for bound, _ in _known_bounds(facts)))), default=None)


def _known_bounds(facts: Facts) -> Iterator[tuple[int, str]]:
    record = facts.fusion
    if record and record.max_positions:
        yield record.max_positions, f"its max_positions is {record.max_positions:,}"
    for node in facts.index.nodes():
        cos = _cosines(node)
        if cos and cos.stored and len(cos.stored.dims) == 2:
            yield cos.stored.dims[0], f"its rotary table has {cos.stored.dims[0]:,} rows"


def past_a_table(facts: Facts, length: int, runs: Callable[[int], bool]) -> str | None:
    """Why so many tokens did not run, if the model runs up to the end of one of its tables and no further."""
    for rows in sorted(set(_table_lengths(facts)), reverse=True):
        inside = rows - _RESERVED_ROWS
        if 0 < inside < length and not runs(rows + 1) and runs(inside):
            return f"past the model's context: its table of positions has {rows:,} rows"
    return None


def _cosines(node: Node) -> Tensor | None:
    if node.op == GQA:
        gqa = Gqa.read(node)
        return gqa.cos_cache if gqa.do_rotary else None
    return node.input(_COS_INPUTS[node.op]) if node.op in _COS_INPUTS else None


def _table_lengths(facts: Facts) -> Iterator[int]:
    """The axis lengths of the fixed tensors from which something other than the tokens takes rows."""
    for node in facts.index.nodes():
        takes_rows = node.op in LOOKUPS or node.op == "Slice"
        if takes_rows and not facts.is_data(node.output):
            shape = facts[node.required(0)].shape or ()
            yield from (size for size in shape if isinstance(size, int) and len(shape) > 1)
