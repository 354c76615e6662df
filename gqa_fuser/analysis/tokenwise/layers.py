"""A fused attention layer."""

from __future__ import annotations

from gqa_fuser.analysis.tokenwise.marks import Mark, Place, Span, tokens_in, unsafe
from gqa_fuser.analysis.tokenwise.picks import PICKED
from gqa_fuser.analysis.tokenwise.visit import Affected, Visit, marked

_OPERANDS = {0, 1, 2}  # among the inputs
_PASTS = {3, 4}
_TIME = 2  # the axis, in a present


def grouped(visit: Visit) -> list[Affected]:
    """Padded keys and values go into the presents alone, and a padded query into its own result."""
    if not visit.masking.hides_keys(visit.node):
        raise unsafe("is not known to treat each token alone")
    visit.only(*_OPERANDS, *_PASTS)
    signature = visit.facts.signature
    for position in _OPERANDS.intersection(visit.positions):
        dims = visit.dims(position)
        is_picked = position == 0 and visit.marks(0) == {PICKED}
        if not is_picked and visit.marks(position) != {tokens_in(dims, signature.batch, signature.new, dims[-1])}:
            raise unsafe("takes the tokens in another order")
    results = [marked(visit.marks(0))]
    rows = None if signature.batch == 1 else Place(0, 1, signature.batch)
    for present in visit.node.outputs[1:]:
        # With no cache, a present serves only the tokens that see no key, and those are padding.
        is_kept = present is not None and (present.is_output or bool(signature.caches))
        slots = Place(_TIME, 1, visit.facts[present].dims[_TIME]) if present and is_kept else None
        results.append(marked([Mark(Span.LATEST, rows, slots)] if slots else []))
    return results
