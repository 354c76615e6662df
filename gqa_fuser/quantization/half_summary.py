"""The sentences that say what stayed in float32, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gqa_fuser.graph.index import Node
from gqa_fuser.quantization.half_attention import AttentionPlan
from gqa_fuser.quantization.half_plan import Cause, Reason
from gqa_fuser.quantization.half_ranges import Ranges
from gqa_fuser.text.formatting import plural

_BRIEFLY = {
    Cause.RANGE: "for range",
    Cause.WEIGHT: "for range",
    Cause.UNPROVEN: "of unknown range",
    Cause.KERNEL: "with no kernel",
    Cause.UNTYPED: "of unknown type",
    Cause.EXCLUDED: "excluded",
    Cause.LOOP: "in loops",
}


def _listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def headline(ends: Sequence[str], wide: Mapping[Node, Reason], dtype: str) -> str:
    """All that a short summary has room for. `ends` names the inputs and outputs that are half."""
    counts = Counter(_BRIEFLY[reason.cause] for reason in wide.values() if reason.cause in _BRIEFLY)
    kept = [f"{plural(count, 'node')} {why}" for why, count in counts.items()]
    rest = f"In float32: {', '.join(kept)}" if kept else "Angles and the sums of norms stay in float32"
    return f"{_listed(['Weights', *(ends or ['activations'])])} are {dtype}. {rest}"


def of_attention(plan: AttentionPlan, has_cache: bool) -> Iterator[str]:
    if plan.why_wide:
        what = (
            "The cache stays" if plan.half_nodes else "Attention and its cache stay" if has_cache else "Attention stays"
        )
        yield f"{what} in float32, since {plan.why_wide}"
    if plan.factors:
        cache = ", so the cache is of use to this model only" if has_cache else ""
        nodes = plural(len(plan.factors), "attention node")
        yield f"Q, K and V of {nodes} are scaled by powers of two to fit float16{cache}"


def of_nodes(wide: Mapping[Node, Reason], ranges: Ranges | None, target: str, dtype: str) -> Iterator[str]:
    for cause in Cause:
        own = {node: reason for node, reason in wide.items() if reason.cause is cause}
        if own and cause is not Cause.BY_DESIGN:
            stay = f"{plural(len(own), 'node')} {'stays' if len(own) == 1 else 'stay'} in float32"
            yield f"{stay}, {_because(cause, own, ranges, target, dtype)}"


def _because(cause: Cause, own: Mapping[Node, Reason], ranges: Ranges | None, target: str, dtype: str) -> str:
    first = next(iter(own)).label
    if cause is Cause.RANGE:
        node = max(own, key=lambda node: own[node].magnitude)
        return f"for values near or beyond the limits of {dtype}, such as {own[node].magnitude:.2g} in '{node.label}'"
    if cause is Cause.WEIGHT:
        return f"for a weight that {dtype} cannot hold, as in '{first}'"
    if cause is Cause.KERNEL:
        operators = sorted({node.proto.op_type for node in own})
        return f"for want of a {dtype} kernel on {target}: {_listed(operators)}"
    if cause is Cause.UNTYPED:
        return f"since the types of their tensors are not known, from '{first}' on"
    if cause is Cause.UNPROVEN:
        assert ranges
        noise = "its samples are made up. Give real inputs with --calibration"
        why = ranges.why_unmeasured or (noise if ranges.is_noise else "no sample reached them")
        return f"since the weights do not prove that {dtype} holds their values, and {why}"
    return "as --exclude asks" if cause is Cause.EXCLUDED else "as a loop and its body do"
