"""A folder with several graphs: what is in it, and which of its graphs a command works on."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.locate import find_model, is_model_name, top_models
from gqa_fuser.files.read import Source, data_locations

MOST_FILES = 100_000
_OWN_CONFIGS = ("config.json", "genai_config.json")
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Folder:
    """Names are paths relative to `root`, with forward slashes."""

    root: Path
    files: tuple[str, ...]  # all but the hidden ones
    selected: tuple[str, ...]  # the graphs to work on

    @property
    def graphs(self) -> list[str]:
        return _graphs_among(self.files)

    @cached_property
    def data(self) -> dict[str, set[str]]:
        """The data files of each graph."""
        return {graph: data_beside(self.root, graph) for graph in self.graphs}


def data_beside(root: Path, graph: str) -> set[str]:
    folder = posixpath.dirname(graph)
    return {posixpath.normpath(posixpath.join(folder, location)) for location in data_locations(root / graph)}


def resolve(source: Source, only: Sequence[str] = (), output: Path | None = None) -> Folder | Source:
    """The folder if it has several graphs, or else the one model that is meant."""
    if not isinstance(source, str | os.PathLike):
        if only:
            raise UsageError("--only chooses among the graphs of a folder, and the model is not a path.")
        return source
    path = Path(source)
    if not path.is_dir():
        _select([find_model(path).name], only, path)
        return path
    try:
        return _resolve_folder(path, only, output)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error


def _resolve_folder(root: Path, only: Sequence[str], output: Path | None) -> Folder | Path:
    top = top_models(root)
    wants_a_file = output is not None and is_model_name(output)
    if len(top) == 1 and not only and (wants_a_file or top[0] != root / "model.onnx"):
        return top[0]
    skips_exports = len(top) == 1 and not only  # such as an earlier output inside the export
    files = _list(root, output, skips_exports)
    graphs = _graphs_among(files)
    if not graphs:
        return root
    selected = _select(graphs, only, root)
    if len(graphs) == 1 or (wants_a_file and len(selected) == 1):
        return root / selected[0]
    if wants_a_file:
        raise UsageError(
            f"{root} holds several models: {listing(selected)}. Give a folder as the output, or choose one with --only."
        )
    return Folder(root, files, tuple(selected))


def _graphs_among(files: Sequence[str]) -> list[str]:
    return [name for name in files if is_model_name(PurePosixPath(name))]


def _select(graphs: Sequence[str], only: Sequence[str], source: Path) -> list[str]:
    def matches(graph: str, pattern: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in (graph, posixpath.basename(graph)))

    for pattern in only:
        if not any(matches(graph, pattern) for graph in graphs):
            raise UsageError(f"--only {pattern} matches no graph of {source}. It has: {listing(graphs)}.")
    return [graph for graph in graphs if not only or any(matches(graph, pattern) for pattern in only)]


def listing(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _list(root: Path, output: Path | None, skips_exports: bool) -> tuple[str, ...]:
    avoided = {os.path.realpath(root)}
    if output is not None and output.name != "onnx":  # which would be part of the input
        avoided.add(os.path.realpath(output))
    names = []
    for path in _walk(root, avoided, skips_exports):
        names.append(path.relative_to(root).as_posix())
        if len(names) > MOST_FILES:
            raise UsageError(f"{root} holds over {MOST_FILES:,} files. Give the model's own folder, or its file.")
    return tuple(sorted(names))


def _walk(folder: Path, avoided: set[str], skips_exports: bool) -> Iterator[Path]:
    """Links are followed, but not back to a folder on the way here. A link to nothing counts as a file."""
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.is_file() or not path.exists():
                yield path
            continue
        real = os.path.realpath(path)
        if any(Path(each).is_relative_to(real) for each in avoided) and (path.is_symlink() or real in avoided):
            continue
        if not (skips_exports and any((path / name).exists() for name in _OWN_CONFIGS)):
            yield from _walk(path, avoided | {real}, skips_exports)
