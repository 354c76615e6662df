"""Where the tokens begin in a graph that takes none, such as an audio encoder or a vision tower."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import BATCH, NEW, PAST, Signature
from gqa_fuser.analysis.size import Size, symbol, symbols
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Tensor


def with_entry(facts: Facts, flow: Flow) -> Signature:
    """The signature with an entry, whose first two sizes become the batch and the new tokens. Or else as it is."""
    signature = facts.signature
    if signature.tokens or signature.states or not flow.sites:
        return signature
    first = min(site.node.order for site in flow.sites)
    found = [each for each in _bottlenecks(facts) if each.producer and each.producer.order < first]
    found = [each for each in found if _holds_tokens(facts, each)]
    if not found:
        return signature
    batches = {info.shape[0] for info in signature.infos.values() if info.shape}
    entry = next((each for each in found if facts[each].dims[0] in batches), found[0])
    batch, new, _ = facts[entry].dims
    renames = _renames(signature, batch)
    return replace(
        signature,
        infos={tensor: info.given(renames) for tensor, info in signature.infos.items()},
        entry=entry,
        batch=batch if isinstance(batch, int) else symbol(BATCH),
        new=new if isinstance(new, int) else symbol(NEW),
    )


def _bottlenecks(facts: Facts) -> Iterator[Tensor]:
    """The tensors from which alone all outputs get their values, the latest first."""
    frontier = {tensor for tensor in facts.index.main.outputs if facts.is_data(tensor)}
    for node in reversed(list(facts.index.main.leaves())):
        if frontier.intersection(node.outputs):
            if len(frontier) == 1:
                yield from frontier
            frontier = frontier.difference(node.outputs).union(facts.data_inputs(node))


def _holds_tokens(facts: Facts, tensor: Tensor) -> bool:
    shape = facts[tensor].shape or ()
    return facts[tensor].dtype in FLOATS and len(shape) == 3 and isinstance(shape[2], int) and not tensor.is_virtual


def _renames(signature: Signature, batch: Size | None) -> dict[str, Size]:
    """The entry's batch becomes BATCH. Any other input axis that has one of the signature's own names loses it."""
    taken = {name for info in signature.infos.values() for size in info.shape or () for name in symbols(size or 0)}
    renames: dict[str, Size] = {name: symbol(unique(name, {*taken})) for name in taken & {BATCH, NEW, PAST}}
    return renames | {name: symbol(BATCH) for name in taken if batch == symbol(name)}
