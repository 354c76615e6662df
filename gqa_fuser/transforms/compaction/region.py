"""The nodes that run on compacted tokens: the layers, and as much between them as saves moves."""

from __future__ import annotations

from collections.abc import Collection

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import NEW
from gqa_fuser.analysis.size import symbols
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.transforms.regions import (
    Region,
    by_token,
    has_movable_edge,
    is_idle_start,
    operands_of,
    results_of,
    rows_mark,
)


def find_region(facts: Facts, scope: Scope, layers: Collection[Node]) -> Region:
    """`layers` are the scope's GroupQueryAttention nodes that need their tokens compacted."""
    least = Region({node: operands_of(facts, node) for node in layers})
    if NEW not in symbols(facts.signature.new):  # then no shape shows which axis the tokens are on
        return least
    region = by_token(facts, scope.nodes, least)
    while unfit := [node for node in region.reads if node not in layers and not has_movable_edge(facts, region, node)]:
        region.drop(unfit)
    _trim(facts, region, layers)
    return region if region.moves < least.moves else least


def _trim(facts: Facts, region: Region, layers: Collection[Node]) -> None:
    """Drop what saves no move, such as the head, whose logits are far wider than its input."""
    for node in reversed(list(region.reads)):
        is_read = any(map(region.readers_within, results_of(node)))
        inputs = set(region.reads[node])
        if node not in layers and not is_read and len(inputs) == 1 and rows_mark(facts, *inputs):
            region.drop([node])
    for node in list(region.reads):
        if node not in layers and is_idle_start(facts, region, node):
            region.drop([node])
