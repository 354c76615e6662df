"""Put an output in place whole or not at all.

Everything is first written to a hidden folder on the same file system, the stage.
"""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files import commit, serialize
from gqa_fuser.files.destination import STAGE, Claim, Destination, data_names
from gqa_fuser.files.signals import uninterrupted
from gqa_fuser.graph.model import Model

__all__ = ["Destination", "Stage", "save", "staged"]

_STAGE_TOKEN_BYTES = 4  # enough to tell apart the stages of runs that write to one folder


def save(model: Model, destination: Destination, force: bool = False) -> None:
    """Write an output with one model."""
    with staged(destination.claim(model), force) as stage:
        for name, source in destination.extras.items():
            stage.add(name, source)
        stage.add_model(destination.model, model, destination.data, destination.chunk_bytes)
        stage.commit()


@contextmanager
def staged(claim: Claim, force: bool) -> Iterator[Stage]:
    """`claim` has the names that are known so far. Unless the stage is committed, nothing is left of it."""
    claim.check(force)
    root = claim.real_root
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    stage = Stage(nearest / (STAGE + secrets.token_hex(_STAGE_TOKEN_BYTES)), claim, force)
    try:
        with claim.explained():
            stage.path.mkdir()
        yield stage
    finally:
        with uninterrupted():
            shutil.rmtree(stage.path, ignore_errors=True)


class Stage:
    def __init__(self, path: Path, claim: Claim, force: bool) -> None:
        self.path = path
        self.data_files: dict[str, list[str]] = {}  # by each model that was added
        self._claim = claim
        self._force = force
        self._others: dict[str, None] = {}

    @property
    def names(self) -> list[str]:
        """Each model comes after all that it needs."""
        data = [name for names in self.data_files.values() for name in names]
        return [*self._others, *data, *self.data_files]

    def add(self, name: str, source: Path | bytes) -> None:
        """A copy of a file, or a file with that content."""
        if isinstance(source, Path) and not source.exists():
            raise InputError(
                f"{source} is a link to a file that does not exist. Restore that file, or remove the link."
            )
        if isinstance(source, Path) and not os.access(source, os.R_OK):
            raise InputError(f"Cannot read {source}. Check its permissions, or give an output that ends in .onnx.")
        with self._writing(name) as path:
            if isinstance(source, bytes):
                path.write_bytes(source)
            else:
                shutil.copyfile(source, path)
        self._others[name] = None

    def add_model(self, name: str, model: Model, data: str | None, chunk_bytes: int | None = None) -> None:
        """Its data is in the model's own folder."""
        names = data_names(model, data, chunk_bytes)
        for taken in sorted({name, *names}.intersection(self.names)):
            raise UsageError(f"Two files of the output would be named {taken}. Rename one of the input's graphs.")
        self.data_files[name] = names
        with self._writing(name) as path:
            if data:
                external = serialize.write_data(model, self.path / data, chunk_bytes)
                path.write_bytes(external.SerializeToString())
            else:
                serialize.write_inline(model, path)

    def drop_model(self, name: str) -> None:
        with self._claim.explained():
            for each in (*self.data_files.pop(name), name):
                (self.path / each).unlink()

    def commit(self) -> None:
        claim = replace(self._claim, names=self.names)
        claim.check(self._force)  # another run may have written there meanwhile
        with claim.explained():
            commit.prepare_to_replace(self.path, claim)
            with uninterrupted():
                if commit.is_replaced_whole(claim):
                    with suppress(OSError):  # a mount point, or a parent that is not ours
                        self.path = self.path.rename(claim.real_root.parent / self.path.name)
                commit.commit(self.path, claim, self.data_files)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        path = self.path / name
        with self._claim.explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
