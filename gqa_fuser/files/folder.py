"""The files of a folder with several graphs."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from gqa_fuser.errors import UsageError
from gqa_fuser.files.locate import export_folder, is_model_name, models_below
from gqa_fuser.files.read import data_locations, is_fused

MOST_FILES = 100_000
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Folder:
    """A folder and its files. Each name is a path relative to `root`, with forward slashes."""

    root: Path
    files: tuple[str, ...]  # all but the hidden ones

    @staticmethod
    def at(root: Path, apart: Path | None = None) -> Folder:
        """List a folder. `apart`, such as the output, is left out even if it lies inside."""
        return Folder(root, _list(root, apart))

    @property
    def graphs(self) -> list[str]:
        return [name for name in self.files if is_model_name(PurePosixPath(name))]

    @cached_property
    def data(self) -> dict[str, set[str]]:
        """The data files of each graph."""
        return {graph: data_beside(self.root, graph) for graph in self.graphs}


def data_beside(root: Path, graph: str) -> set[str]:
    """The data files that a graph names, by their paths from `root`."""
    folder = posixpath.dirname(graph)
    return {posixpath.normpath(posixpath.join(folder, location)) for location in data_locations(root / graph)}


def has_other_parts(root: Path, model: Path, apart: Path | None) -> bool:
    """Whether the subfolders beside a folder's one model have graphs that belong with it. Earlier outputs do not."""
    below = [path for path in models_below(root) if not _is_within(path, apart)]
    if model != root / "model.onnx":  # by itself it is written as model.onnx, whatever other exports lie below
        below = [path for path in below if not (export_folder(path) / "config.json").exists()]
    found = set(map(is_fused, below))
    return False in found or (True in found and bool(is_fused(model)))


def _is_within(path: Path, place: Path | None) -> bool:
    """True if `path` lies in `place`. A file's own link is not followed, since Hub snapshots link to one store."""
    return place is not None and _place(path).is_relative_to(_place(place))


def _place(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_dir() else Path(os.path.realpath(path.parent), path.name)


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
    """Each visible file, and each broken link. Links to folders are followed, except back to one in `way`."""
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
