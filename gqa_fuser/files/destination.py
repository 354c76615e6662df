"""The files of an output, and whether they may be written: never over an input, and over an output only by force."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gqa_fuser.errors import OutputError, UsageError
from gqa_fuser.files.locate import export_folder
from gqa_fuser.graph.model import Model

STAGE = ".gqa-fuser-"  # starts the name of anything that is written on the way to an output


@dataclass(frozen=True)
class Destination:
    """The files of one output, by path relative to `root`."""

    root: Path
    model: str
    data: str | None  # None keeps the weights inside the model file
    is_folder: bool = False  # whether `root` itself is the output
    extras: Mapping[str, Path | bytes] = field(default_factory=dict)  # files to copy, or their content

    @property
    def names(self) -> list[str]:
        """In the order of writing: the model comes after all that it needs."""
        names = list(self.extras)
        if self.data:
            names.append(self.data)
        names.append(self.model)
        return names

    @property
    def real_root(self) -> Path:
        """Without links, and without a `..` after a folder that does not exist yet."""
        return Path(os.path.realpath(self.root))


def check(destination: Destination, model: Model, force: bool) -> None:
    """Raise unless the output may be written."""
    if destination.data and not _is_utf8(destination.data):
        raise UsageError(f"A model can only name its data file in UTF-8, which {destination.data} is not. Rename it.")
    with explained(destination):
        _check_replaceable(destination, model)
        taken = _first_taken(destination)
    if taken and not force:
        raise UsageError(f"{taken} already exists. Pass --force to replace it, or choose another output.")


def _is_utf8(name: str) -> bool:
    """Python reads the bytes of a file name that are not UTF-8 as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in name)


def _check_replaceable(destination: Destination, model: Model) -> None:
    """Raise if something is in the way that not even --force replaces."""
    root = destination.real_root
    if root.exists() and not root.is_dir():
        raise UsageError(f"{destination.root} is a file. Give a folder, or a name that ends in .onnx.")
    inputs = [path.stat() for path in _inputs(destination, model) if path.exists()]
    for name in reversed(destination.names):
        path = root / name
        shown = destination.root / name
        if path.is_dir():
            raise UsageError(f"{shown} is a folder. Choose another output.")
        if path.exists() and any(os.path.samestat(path.stat(), each) for each in inputs):
            raise UsageError(f"{shown} is part of the input, which is never overwritten. Choose another output.")


def _first_taken(destination: Destination) -> Path | None:
    """A part of the output that exists already, as the user would spell it."""
    root = destination.real_root
    if destination.is_folder and root.is_dir() and _holds_more_than_stages(root):
        return destination.root
    for name in reversed(destination.names):
        if os.path.lexists(root / name):
            return destination.root / name
    return None


def _holds_more_than_stages(folder: Path) -> bool:
    return any(not path.name.startswith(STAGE) for path in folder.iterdir())


def _inputs(destination: Destination, model: Model) -> Iterator[Path]:
    yield from model.data_files
    yield from (source for source in destination.extras.values() if isinstance(source, Path))
    if model.path:
        yield model.path
        yield from (export_folder(model.path) / name for name in destination.extras)  # configs that are edited copies


@contextmanager
def explained(destination: Destination) -> Iterator[None]:
    """Turn what the system refuses into an OutputError."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {destination.root / destination.model}: {error.strerror or error}. "
            "Check the free space and permissions, or choose another output."
        ) from error
