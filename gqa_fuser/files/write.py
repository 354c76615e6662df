"""Put an output in place whole or not at all.

Everything is first written to a hidden folder on the same file system, the stage. A new folder is that stage,
renamed. An old folder that holds nothing else changes places with it. Otherwise its files are renamed one by one.
"""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx

from gqa_fuser.errors import InputError
from gqa_fuser.files import serialize
from gqa_fuser.files.destination import STAGE, Destination, check, explained
from gqa_fuser.files.exchange import exchange
from gqa_fuser.graph.model import Model

__all__ = ["Destination", "check", "save"]

_STAGE_TOKEN_BYTES = 4  # enough to tell apart the stages of runs that write to one folder


def save(model: Model, destination: Destination, force: bool = False) -> Path:
    """Write the output and return the path of its model file."""
    check(destination, model, force)
    with explained(destination), _stage(destination) as stage:
        external = _fill(stage, model, destination)
        check(destination, model, force)  # another run may have written there meanwhile
        with _uninterrupted():
            _commit(stage, destination, external)
    return destination.root / destination.model


@contextmanager
def _stage(destination: Destination) -> Iterator[Path]:
    root = destination.real_root
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    stage = nearest / (STAGE + secrets.token_hex(_STAGE_TOKEN_BYTES))
    try:
        with _uninterrupted():
            stage.mkdir()
            if _is_replaced_whole(destination):
                with suppress(OSError):  # a mount point, or a parent that is not ours
                    stage = stage.rename(root.parent / stage.name)
        yield stage
    finally:
        with _uninterrupted():
            shutil.rmtree(stage, ignore_errors=True)


def _is_replaced_whole(destination: Destination) -> bool:
    """Whether the output is an existing folder in which nothing would outlive the write, nor this process stand."""
    root = destination.real_root
    if not destination.is_folder or not root.is_dir():
        return False
    files = {root / name for name in destination.names}
    folders = _folders_above(files, root)
    if any(folder.is_symlink() or folder.samefile(os.curdir) for folder in folders):
        return False
    replaced = files | folders
    present = (path for folder in folders for path in folder.iterdir())
    return all(path in replaced or path.name.startswith(STAGE) for path in present)


def _folders_above(files: set[Path], root: Path) -> set[Path]:
    """The existing folders on the way from `root`, which is one of them, to each file."""
    parents = {folder for file in files for folder in file.parents}
    return {folder for folder in parents if folder.is_relative_to(root) and folder.exists()}


def _fill(stage: Path, model: Model, destination: Destination) -> onnx.ModelProto | None:
    """Write every file, and return the model if it refers to a data file."""
    for name in destination.names:
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
    for name, source in destination.extras.items():
        if isinstance(source, bytes):
            (stage / name).write_bytes(source)
        elif os.access(source, os.R_OK):
            shutil.copyfile(source, stage / name)
        else:
            raise InputError(f"Cannot read {source}. Check its permissions, or give an output that ends in .onnx.")
    external = None
    if destination.data:
        external = serialize.write_data(model, stage / destination.data)
        (stage / destination.model).write_bytes(external.SerializeToString())
    else:
        serialize.write_inline(model, stage / destination.model)
    _prepare_to_replace(stage, destination)
    return external


def _prepare_to_replace(stage: Path, destination: Destination) -> None:
    """If there are old files, put the new ones on the disk and give them the same permissions."""
    root = destination.real_root
    replaced = [name for name in destination.names if (root / name).exists()]
    if not replaced:
        return
    for name in destination.names:
        _flush(stage / name)
    for name in replaced:
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(root / name, stage / name)


def _flush(path: Path) -> None:
    """An old file must not go before the new one is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _commit(stage: Path, destination: Destination, external: onnx.ModelProto | None) -> None:
    root = destination.real_root
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        stage.rename(root)
        return
    if stage.parent == root.parent and _is_replaced_whole(destination):
        swapped = _swap(stage, root)
        if swapped:
            return
    _rename_each(stage, destination, external)


def _swap(stage: Path, root: Path) -> bool:
    """Whether the stage has taken the folder's place, with its owner and permissions."""
    old = root.stat()
    new = stage.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            shutil.chown(stage, old.st_uid, old.st_gid)
        shutil.copystat(root, stage)
        os.utime(stage)
    except OSError:
        return False
    return exchange(stage, root)


def _rename_each(stage: Path, destination: Destination, external: onnx.ModelProto | None) -> None:
    root = destination.real_root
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
    interim_model = stage / "bridge"
    try:
        interim_model.write_bytes(serialize.relocated(external, bridge.name).SerializeToString())
        _flush(interim_model)
        try:
            os.link(data, bridge)
        except OSError:
            shutil.copyfile(data, bridge)
            _flush(bridge)
        interim_model.replace(target)
    except OSError:
        bridge.unlink(missing_ok=True)
        raise
    return bridge


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, SIGTERM and a closed terminal until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = {}
    for number in _interrupting_signals():
        previous[number] = signal.signal(number, lambda received, _: caught.append(received))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for pending in caught:
            signal.raise_signal(pending)


def _interrupting_signals() -> list[signal.Signals]:
    """Those that this system has, without any whose handler was set outside Python and could not be put back."""
    known = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    return [number for number in known if signal.getsignal(number) is not None]
