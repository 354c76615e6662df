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
        return [*self.extras, *([self.data] if self.data else []), self.model]

    @property
    def real_root(self) -> Path:
        """Without links, and without a `..` after a folder that does not exist yet."""
        return Path(os.path.realpath(self.root))


def check(destination: Destination, model: Model, force: bool) -> None:
    """Raise unless the output may be written."""
    shown, root = destination.root, destination.real_root
    if any("\ud800" <= character <= "\udfff" for character in destination.data or ""):
        raise UsageError(f"A model can only name its data file in UTF-8, which {destination.data} is not. Rename it.")
    with explained(destination):
        if root.exists() and not root.is_dir():
            raise UsageError(f"{shown} is a file. Give a folder, or a name that ends in .onnx.")
        inputs = [path.stat() for path in _inputs(destination, model) if path.exists()]
        for name in reversed(destination.names):
            if (root / name).is_dir():
                raise UsageError(f"{shown / name} is a folder. Choose another output.")
            if (root / name).exists() and any(os.path.samestat((root / name).stat(), each) for each in inputs):
                raise UsageError(
                    f"{shown / name} is part of the input, which is never overwritten. Choose another output."
                )
        taken = [shown / name for name in reversed(destination.names) if os.path.lexists(root / name)]
        if destination.is_folder and root.is_dir() and not all(p.name.startswith(STAGE) for p in root.iterdir()):
            taken.insert(0, shown)
    if taken and not force:
        raise UsageError(f"{taken[0]} already exists. Pass --force to replace it, or choose another output.")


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
