"""What a fused model needs and no longer takes, and what else was found. `fuse` and `inspect` both say it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gqa_fuser.cli.text.layers import is_cross, notes_of, refusals_of
from gqa_fuser.cli.text.shared import field
from gqa_fuser.report import FuseReport, Hazard

_MIB = 2**20


def terms_lines(report: FuseReport) -> Iterator[str]:
    yield from field("Needs", _needs(report))
    rules = [each for each in report.restrictions if each.code not in report.kept_by_consumer]
    enforced = [each.message for each in rules if each.enforced]
    unenforced = [each.message for each in rules if not each.enforced]
    yield from field("Limits", _rules("It raises an error on input that breaks", enforced))
    yield from field("Not checked", _rules("It can give wrong values on input that breaks", unenforced))


def findings_lines(report: FuseReport) -> Iterator[str]:
    """Of one graph."""
    yield from field("Note", notes_of(report.layers))
    has_others = not all(map(is_cross, report.layers))
    yield from field(
        "Left unfused", refusals_of([each for each in report.layers if not (has_others and is_cross(each))])
    )
    yield from field("Unsafe nodes", _hazards(report.hazards))


def _needs(report: FuseReport) -> Iterator[str]:
    if report.newest_onnxruntime:
        yield f"It is right only in onnxruntime {report.oldest_onnxruntime} to {report.newest_onnxruntime}."
    elif report.oldest_onnxruntime:
        yield f"It runs in onnxruntime {report.oldest_onnxruntime} or later."
    if report.max_positions:
        yield f"It takes up to {report.max_positions:,} positions (from {report.max_positions_source})."
    if report.cache_bytes is not None:
        yield f"Its cache takes {report.cache_bytes / _MIB:,.1f} MiB a sequence at max_length."


def _rules(opening: str, messages: Sequence[str]) -> Iterator[str]:
    if messages:
        yield f"{opening} {'one of these rules' if len(messages) > 1 else 'this rule'}:"
        yield from (f"- {message}." for message in messages)


def _hazards(hazards: Sequence[Hazard]) -> Iterator[str]:
    """Each message once, with the first of its nodes."""
    nodes: dict[str, list[str]] = {}
    for hazard in hazards:
        nodes.setdefault(hazard.message, []).append(hazard.node)
    for message, (first, *others) in nodes.items():
        more = f" and {len(others)} more" if others else ""
        yield f"'{first}'{more}: {message}"
