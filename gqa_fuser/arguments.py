"""Checks of the public functions' arguments. Each returns a plain Python value, or raises a UsageError that names it.

Values may come from numpy or from JSON, so 64.0 is a whole number and any collection is a list.
"""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from gqa_fuser.errors import UsageError
from gqa_fuser.options import Options, Progress, declared_options

PathLike = str | os.PathLike[str]
T = TypeVar("T")


def _require(holds: bool, name: str, wanted: str, value: object) -> None:
    if not holds:
        kind = type(value).__name__
        shown = f"the {kind} {value!r}" if isinstance(value, str | numbers.Number) else f"an object of type {kind}"
        raise UsageError(f"{name} must be {wanted}, not {shown}.")


def optional(check: Callable[[str, Any], T], name: str, value: object) -> T | None:
    return None if value is None else check(name, value)


def flag(name: str, value: object) -> bool:
    _require(isinstance(value, numbers.Integral | np.bool_ | None), name, "True or False", value)
    return bool(value)


def number(name: str, value: Any) -> float:
    _require(isinstance(value, numbers.Real), name, "a number", value)
    return float(value)


def integer(name: str, value: Any) -> int:
    is_whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    _require(is_whole, name, "a whole number", value)
    return int(value)


def string(name: str, value: Any) -> str:
    _require(isinstance(value, str | os.PathLike), name, "a string", value)
    return os.fsdecode(value)


def path(name: str, value: Any, wanted: str = "a path or None") -> Path:
    _require(isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value), name, wanted, value)
    return Path(os.fsdecode(value))


def items(name: str, value: Any) -> tuple[Any, ...]:
    _require(np.iterable(value) and not isinstance(value, str | bytes | Mapping), name, "a list or a tuple", value)
    return tuple(value)


def strings(name: str, value: object) -> tuple[str, ...]:
    return tuple(string(f"Each of {name}", item) for item in items(name, value))


def integers(name: str, value: object) -> tuple[int, ...]:
    return tuple(integer(f"Each of {name}", item) for item in items(name, value))


def string_map(name: str, value: Any) -> dict[str, str]:
    pairs = {} if value is None else value
    is_map = isinstance(pairs, Mapping) and all(isinstance(each, str) for each in (*pairs, *pairs.values()))
    _require(is_map, name, "a dict of strings", value)
    return dict(pairs)


def require_model(name: str, value: object) -> None:
    if not isinstance(value, onnx.ModelProto):
        path(name, value, "a path or an onnx.ModelProto")


def progress(value: Progress | None) -> Progress:
    _require(value is None or callable(value), "progress", "a function", value)
    return value or (lambda stage, done, total: None)


# An option of any other type is a string. Which words it takes is checked with the target.
_OPTION_CHECKS: dict[object, Callable[[str, Any], object]] = {
    bool: flag,
    bool | None: flag,
    int | None: integer,
    float | None: number,
    tuple[str, ...]: strings,
    tuple[int, ...]: integers,
    Mapping[str, str]: string_map,
}


def options(value: Options | None) -> Options:
    """The options with plain values. None stands for an option's default."""
    _require(isinstance(value, Options | None), "options", "a gqa_fuser.Options", value)
    given = value or Options()
    values: dict[str, Any] = {}
    for option in declared_options():
        own = getattr(given, option.name)
        check = _OPTION_CHECKS.get(option.type, string)
        values[option.name] = option.default if own is None else check(f"Options.{option.name}", own)
    return dataclasses.replace(given, **values)
