"""The files of an output, and whether they may be written: never over an input, and over an output only by force."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from gqa_fuser.errors import OutputError, UsageError
from gqa_fuser.files.json_file import entry, read_json
from gqa_fuser.files.locate import export_folder
from gqa_fuser.files.serialize import chunk_names, data_sizes
from gqa_fuser.graph.model import Model

STAGE = ".gqa-fuser-"  # starts the name of anything that is written on the way to an output
_GENAI_CONFIG = "genai_config.json"


@dataclass(frozen=True)
class Claim:
    """The files that an output takes, by path relative to `root`."""

    root: Path
    is_folder: bool  # whether `root` itself is the output
    names: Sequence[str]  # in the order of writing: a model comes after all that it needs
    inputs: Sequence[Path]  # the files that it must never replace
    stale: Sequence[str] = ()  # files of an earlier output that go with it, although nothing takes their place

    @property
    def real_root(self) -> Path:
        """The root with its links resolved, and with no `..` after a folder that does not exist yet."""
        return Path(os.path.realpath(self.root))

    def dropping(self, names: Iterable[str]) -> Claim:
        """The same claim, with those of these files as stale that are there, and are neither written nor inputs."""
        inputs = {_identity(path) for path in self.inputs if path.exists()}
        paths = {name: self.real_root / name for name in names if name not in self.names}
        return replace(
            self, stale=[name for name, path in paths.items() if path.is_file() and _identity(path) not in inputs]
        )

    def check(self, force: bool) -> None:
        """Raise unless the output may be written."""
        with self.explained():
            self._check_replaceable()
            taken = self._first_taken()
        if taken and not force:
            raise UsageError(f"{taken} already exists. Pass --force to replace it, or choose another output.")

    def _check_replaceable(self) -> None:
        """Raise if something is in the way that not even --force replaces."""
        root = self.real_root
        if root.exists() and not root.is_dir():
            raise UsageError(f"{self.root} is a file. Give a folder, or a name that ends in .onnx.")
        inputs = {_identity(path) for path in self.inputs if path.exists()}
        for name in reversed(self.names):
            path = root / name
            shown = self.root / name
            if path.is_dir():
                raise UsageError(f"{shown} is a folder. Choose another output.")
            if path.exists() and _identity(path) in inputs:
                raise UsageError(f"{shown} is part of the input, which is never overwritten. Choose another output.")

    def require_no_stale_config(self) -> None:
        """genai's config says how its model is to be called, so it must not outlive that model. Needs all the names."""
        for name in self.names:
            config = PurePosixPath(name).with_name(_GENAI_CONFIG).as_posix()
            if name.endswith(".onnx") and config not in self.names and (self.real_root / name).exists():
                graphs = entry(read_json(self.real_root / config), "model")
                files = [entry(graph, "filename") for graph in graphs.values()] if isinstance(graphs, dict) else []
                if PurePosixPath(name).name in files:
                    raise UsageError(
                        f"{self.root / config} was written for the {self.root / name} that would be replaced, and "
                        "genai could run the new one wrongly. Pass --layout genai, or delete that file, or choose "
                        "another output."
                    )

    def _first_taken(self) -> Path | None:
        """A part of the output that exists already, as the user would spell it."""
        root = self.real_root
        if self.is_folder and root.is_dir() and _holds_more_than_stages(root):
            return self.root
        for name in reversed(self.names):
            if os.path.lexists(root / name):
                return self.root / name
        return None

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn what the system refuses into an OutputError."""
        try:
            yield
        except OSError as error:
            shown = self.root if self.is_folder else self.root / self.names[-1]
            raise OutputError(
                f"Cannot write {shown}: {error.strerror or error}. "
                "Check the free space and permissions, or choose another output."
            ) from error


@dataclass(frozen=True)
class Destination:
    """Where one model goes, by path relative to `root`."""

    root: Path
    model: str
    data: str | None  # None keeps the weights inside the model file
    is_folder: bool = False  # whether `root` itself is the output
    extras: Mapping[str, Path | bytes] = field(default_factory=dict)  # files to copy, or their content
    chunk_bytes: int | None = None  # past this size, the data goes on in `<data>_1` and so on

    @property
    def path(self) -> Path:
        return self.root / self.model

    def claim(self, model: Model) -> Claim:
        names = [*self.extras, *data_names(model, self.data, self.chunk_bytes), self.model]
        return Claim(self.root, self.is_folder, names, list(_inputs(self, model)))


def data_names(model: Model, first: str | None, chunk_bytes: int | None) -> list[str]:
    if first is None:
        return []
    if not _is_utf8(first):
        raise UsageError(f"A model can only name its data file in UTF-8, which {first} is not. Rename it.")
    return chunk_names(first, len(data_sizes(model, chunk_bytes)))


def _is_utf8(name: str) -> bool:
    """False for a file name with bytes that are not UTF-8, which Python reads as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in name)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _holds_more_than_stages(folder: Path) -> bool:
    return any(not path.name.startswith(STAGE) for path in folder.iterdir())


def _inputs(destination: Destination, model: Model) -> Iterator[Path]:
    yield from model.data_files
    yield from (source for source in destination.extras.values() if isinstance(source, Path))
    if model.path:
        yield model.path
        yield from (export_folder(model.path) / name for name in destination.extras)  # configs that are edited copies
