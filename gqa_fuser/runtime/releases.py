"""onnxruntime versions, as (major, minor)."""

from __future__ import annotations

import re

from gqa_fuser.errors import UsageError

Version = tuple[int, int]

OLDEST: Version = (1, 20)  # the oldest release that has been tested
RELEASES: tuple[Version, ...] = tuple((1, minor) for minor in range(20, 33))  # those that the operator table has
# The newest IR version and opset that each release loads.
_LOADS = {
    (1, 20): (10, 21),
    (1, 22): (10, 22),
    (1, 23): (11, 23),
    (1, 24): (13, 25),
    (1, 26): (13, 26),
    (1, 32): (14, 28),
}
# These releases add nothing to the operator or the file format that the release before them rejects.
_LIKE_THE_ONE_BEFORE = {(1, 21), (1, 26), (1, 27), (1, 31)}


def enforceable(oldest: Version) -> Version:
    """The oldest release that would still load a model which is written for `oldest`, whatever the model contains."""
    major, minor = oldest
    return enforceable((major, minor - 1)) if oldest in _LIKE_THE_ONE_BEFORE else oldest


def parse_version(text: str) -> Version:
    match = re.fullmatch(r"([0-9]{1,4})\.([0-9]{1,4})(\.[0-9]+)?", text.strip())
    if not match:
        raise UsageError(f"'{text}' is not an onnxruntime version. Write it like 1.24.")
    return int(match[1]), int(match[2])


def show(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def oldest_loader(ir_version: int, opset: int) -> Version | None:
    """The oldest release that is known to load such a model."""
    for version, (newest_ir, newest_opset) in _LOADS.items():
        if ir_version <= newest_ir and opset <= newest_opset:
            return version
    return None
