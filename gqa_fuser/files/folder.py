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
from gqa_fuser.files.locate import export_folder, find_model, is_model_name, models_below, top_models
from gqa_fuser.files.read import Source, data_locations, is_fused

MOST_FILES = 100_000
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


def whole(root: Path) -> Folder:
    """Even if it has one graph."""
    files = _list(root, None)
    return Folder(root, files, tuple(_graphs_among(files)))


def data_beside(root: Path, graph: str) -> set[str]:
    folder = posixpath.dirname(graph)
    return {posixpath.normpath(posixpath.join(folder, location)) for location in data_locations(root / graph)}


def resolve(source: Source, only: Sequence[str] = (), output: Path | None = None) -> Folder | Source:
    """The folder if it has several graphs, or else the one model that is meant."""
    is_file = output is not None and is_model_name(output)
    found = find(source, only, None if is_file else output, is_one_wanted=is_file)
    if not isinstance(found, Folder) or not is_file:
        return found
    if len(found.selected) > 1:
        raise UsageError(
            f"{found.root} holds several models: {listing(found.selected)}. Give a folder as the output, or choose one "
            "with --only."
        )
    return found.root / found.selected[0]


def find(source: Source, only: Sequence[str], apart: Path | None, is_one_wanted: bool) -> Folder | Source:
    """`apart` is no part of the folder, even if it lies inside. With `is_one_wanted`, one top model stands alone."""
    if not isinstance(source, str | os.PathLike):
        if only:
            raise UsageError("--only chooses among the graphs of a folder, and the model is not a path.")
        return source
    path = Path(source)
    try:
        if path.is_dir():
            return _find_in(path, only, apart, is_one_wanted)
        _select([find_model(path).name], only, path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error
    return path


def _find_in(root: Path, only: Sequence[str], apart: Path | None, is_one_wanted: bool) -> Folder | Path:
    top = top_models(root)
    if len(top) == 1 and not only and (is_one_wanted or not _has_other_parts(root, top[0], apart)):
        return top[0]
    files = _list(root, apart)
    graphs = _graphs_among(files)
    if not graphs:
        return root
    selected = _select(graphs, only, root)
    return root / graphs[0] if len(graphs) == 1 else Folder(root, files, tuple(selected))


def _has_other_parts(root: Path, model: Path, apart: Path | None) -> bool:
    """Whether the subfolders beside a folder's one model have graphs that belong with it. Earlier outputs do not."""
    below = [path for path in models_below(root) if not _is_within(path, apart)]
    if model != root / "model.onnx":  # alone it gets that name, which another export beside it must not change
        below = [path for path in below if not (export_folder(path) / "config.json").exists()]
    found = set(map(is_fused, below))
    return False in found or (True in found and bool(is_fused(model)))


def _is_within(path: Path, place: Path | None) -> bool:
    """A file's own link is not followed, since snapshots of different models link to one store."""
    return place is not None and _place(path).is_relative_to(_place(place))


def _place(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_dir() else Path(os.path.realpath(path.parent), path.name)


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


def _list(root: Path, apart: Path | None) -> tuple[str, ...]:
    # An output named `onnx` would be part of the input, and one that holds the folder takes nothing from it.
    if apart is not None and (apart.name == "onnx" or _is_within(root, apart)):
        apart = None
    names = []
    for path in _walk(root, {os.path.realpath(root)}, apart):
        names.append(path.relative_to(root).as_posix())
        if len(names) > MOST_FILES:
            raise UsageError(f"{root} holds over {MOST_FILES:,} files. Give the model's own folder, or its file.")
    return tuple(sorted(names))


def _walk(folder: Path, way: set[str], apart: Path | None) -> Iterator[Path]:
    """Links are followed, but not back to a folder on the way here. A link to nothing counts as a file."""
    for path in folder.iterdir():
        if path.name.startswith(".") or _is_within(path, apart):
            continue
        if not path.is_dir():
            if path.is_file() or not path.exists():
                yield path
            continue
        real = os.path.realpath(path)
        if not any(Path(each).is_relative_to(real) for each in way):
            yield from _walk(path, way | {real}, apart)
