"""Put an output in place whole or not at all, and never over an input.

Everything is first written to a hidden folder on the same file system, then renamed.
"""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from gqa_fuser.errors import OutputError, UsageError
from gqa_fuser.graph import serialize
from gqa_fuser.graph.model import Model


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


def check(destination: Destination, model: Model, force: bool) -> None:
    """Raise unless the output may be written."""
    root = destination.root
    copied = [source for source in destination.extras.values() if isinstance(source, Path)]
    inputs = [*filter(None, [model.path]), *model.data_files, *copied]
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file. Give a folder, or a name that ends in .onnx.")
    for path in (root / name for name in destination.names):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Choose another output.")
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise UsageError(f"{path} is part of the input, which is never overwritten. Choose another output.")
    taken = [root / name for name in reversed(destination.names) if os.path.lexists(root / name)]
    if destination.is_folder and root.is_dir() and any(root.iterdir()):
        taken.insert(0, root)
    if taken and not force:
        raise UsageError(f"{taken[0]} already exists. Pass --force to replace it, or choose another output.")


def save(model: Model, destination: Destination, force: bool = False) -> Path:
    """Write the output and return the path of its model file."""
    root = destination.root
    try:
        check(destination, model, force)
        home = next(folder for folder in (root.absolute(), *root.absolute().parents) if folder.exists())
        stage = home / f".gqa-fuser-{secrets.token_hex(4)}"
        try:
            stage.mkdir()
            external = _stage(model, destination, stage)
            with _uninterrupted():
                _commit(destination, stage, external)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise OutputError(
            f"Cannot write {root / destination.model}: {error.strerror or error}. "
            "Check the free space and permissions, or choose another output."
        ) from error
    return root / destination.model


def _stage(model: Model, destination: Destination, stage: Path) -> onnx.ModelProto | None:
    for name in destination.names:
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
    for name, source in destination.extras.items():
        if isinstance(source, Path):
            shutil.copyfile(source, stage / name)
        else:
            (stage / name).write_bytes(source)
    external = None
    if destination.data:
        external = serialize.write_data(model, stage / destination.data)
        (stage / destination.model).write_bytes(external.SerializeToString())
    else:
        serialize.write_inline(model, stage / destination.model)
    for name in destination.names:
        if (destination.root / name).exists():  # the old file must not go before the new one is on the disk
            with (stage / name).open("rb+") as file:
                os.fsync(file.fileno())
    return external


def _commit(destination: Destination, stage: Path, external: onnx.ModelProto | None) -> None:
    root = destination.root
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        stage.rename(root)
        return
    for name in destination.names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    bridge = None
    if external is not None and destination.data and (root / destination.model).exists():
        bridge = _bridge(external, stage, stage / destination.data, root / destination.model)
    for name in destination.names:
        (stage / name).replace(root / name)
    if bridge:
        bridge.unlink()


def _bridge(external: onnx.ModelProto, stage: Path, data: Path, target: Path) -> Path:
    """Replace the old model by a new one that reads its data under a temporary name, which is returned.

    A model and its data cannot be renamed together. With this step between, the model file matches its data at
    every instant.
    """
    bridge = target.with_name(f"{stage.name}.data")
    try:
        (stage / "bridge").write_bytes(serialize.relocated(external, bridge.name).SerializeToString())
        try:
            os.link(data, bridge)
        except OSError:
            shutil.copyfile(data, bridge)
        (stage / "bridge").replace(target)
    except OSError:
        bridge.unlink(missing_ok=True)
        raise
    return bridge


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    previous = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for pending in caught:
            signal.raise_signal(pending)
