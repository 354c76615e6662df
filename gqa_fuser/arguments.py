"""The types of the public functions' arguments. A wrong one is a UsageError that names it."""

from __future__ import annotations

import dataclasses
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from gqa_fuser.errors import UsageError
from gqa_fuser.options import Options, Progress, declared_options

PathLike = str | os.PathLike[str]

_WORDS: dict[object, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    types.NoneType: "None",
    onnx.ModelProto: "an onnx.ModelProto",
    os.PathLike: "a path",
    Options: "a gqa_fuser.Options",
    Callable: "a function",
}
_ACCEPTED: dict[object, Any] = {bool: (int, types.NoneType), float: (int, float)}


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value in Python's own types, since it may come from numpy, from JSON or from any collection."""
    plain = _plain(value)
    if not _fits(plain, kind):
        raise UsageError(f"{name} must be {_described(kind)}, not {_shown(value)}.")
    return plain


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(map(_plain, value))
    return value


def require_model(name: str, value: object) -> None:
    if not isinstance(value, onnx.ModelProto):
        _path(name, value, "a path or an onnx.ModelProto")


def output_path(output: object) -> Path | None:
    return None if output is None else _path("output", output, "a path or None")


def checked_progress(progress: Progress | None) -> Progress:
    checked("progress", progress, Callable | None)
    return progress or _quiet


def checked_options(options: Options | None) -> Options:
    checked("options", options, Options | None)
    if options is None:
        return Options()
    values = {}
    for option in declared_options():
        value = getattr(options, option.name)
        if value is None and typing.get_origin(option.type) in (tuple, Mapping):
            values[option.name] = option.default
        else:
            values[option.name] = checked(f"The option {option.name}", value, option.type)
    return dataclasses.replace(options, **values)


def _path(name: str, value: object, wanted: str) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{name} must be {wanted}, not {_shown(value)}.")
    return Path(text)


def _fits(value: object, kind: Any) -> bool:
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is typing.Literal:  # which words it takes is checked with the target
        return isinstance(value, str)
    if origin in (tuple, Sequence):
        return isinstance(value, tuple) and all(_fits(item, parts[0]) for item in value)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(_fits(item, str) for pair in value.items() for item in pair)
    if kind is int and isinstance(value, bool):
        return False
    return isinstance(value, _ACCEPTED.get(kind, kind))


def _described(kind: Any) -> str:
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_described, parts))
    if origin is typing.Literal:
        return " or ".join(map(repr, parts))
    if origin in (tuple, Sequence):
        return "a list or a tuple" if parts[0] is object else f"a list or a tuple, each item {_described(parts[0])}"
    return "a dict of strings" if origin is Mapping else _WORDS[kind]


def _shown(value: object) -> str:
    kind = type(value).__name__
    return f"the {kind} {value!r}" if isinstance(value, str | numbers.Number) else f"an object of type {kind}"


def _quiet(stage: str, done: int, total: int) -> None:
    pass
