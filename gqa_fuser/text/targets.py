"""The report of `targets`."""

from __future__ import annotations

from collections.abc import Iterator

from gqa_fuser.report import Support, TargetsReport
from gqa_fuser.text.formatting import field, table

_STATUS_WORDS = {"right": "yes", "unknown": "?", "error": "error"}  # a silent fault is shown in capitals


def targets_lines(report: TargetsReport) -> Iterator[str]:
    yield from table(target_rows(report))
    yield ""
    yield "IGNORED and WRONG give a wrong result with no error. (read) was taken from source code."
    yield "(dry) was also loaded and launched with no GPU, so no value was checked. The rest was run."
    yield ""
    for target in report.targets:
        yield from field(target.name, [target.description, *target.notes])


def target_rows(report: TargetsReport) -> list[list[str]]:
    targets = report.targets
    rows = [["", *(target.name for target in targets)]]
    for feature in report.features:
        rows.append([feature, *(_support_text(target.features[feature]) for target in targets)])
    rows.append(["default padding", *(target.padding for target in targets)])
    rows.append(["default packed QKV", *("yes" if target.packed_qkv else "no" for target in targets)])
    return rows


def _support_text(support: Support) -> str:
    text = _STATUS_WORDS.get(support.status, support.status.upper())
    if support.since:
        text += f" {support.since}+"
    if support.evidence != "run":
        text += f" ({support.evidence})"
    return text
