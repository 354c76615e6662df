"""Move a filled stage into place.

A new folder is the stage, renamed. An old folder that holds nothing else changes places with it. Otherwise the files
are renamed one by one.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnx

from gqa_fuser.files import serialize
from gqa_fuser.files.destination import STAGE, Claim
from gqa_fuser.files.exchange import exchange

DataFiles = Mapping[str, Sequence[str]]  # by each model that was written


def prepare_to_replace(stage: Path, claim: Claim) -> None:
    """If there are old files, put the new ones on the disk and give them the same permissions."""
    root = claim.real_root
    replaced = [name for name in claim.names if (root / name).exists()]
    if not replaced:
        return
    for name in claim.names:
        _flush(stage / name)
    for name in replaced:
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(root / name, stage / name)


def is_replaced_whole(claim: Claim) -> bool:
    """Whether the output is an existing folder in which nothing would outlive the write, nor this process stand."""
    root = claim.real_root
    if not claim.is_folder or not root.is_dir():
        return False
    files = {root / name for name in claim.names}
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


def _flush(path: Path) -> None:
    """An old file must not go before the new one is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def commit(stage: Path, claim: Claim, data_files: DataFiles) -> None:
    root = claim.real_root
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        stage.rename(root)
        return
    if stage.parent == root.parent and is_replaced_whole(claim):
        swapped = _swap(stage, root)
        if swapped:
            return
    _rename_each(stage, claim, data_files)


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


def _rename_each(stage: Path, claim: Claim, data_files: DataFiles) -> None:
    root = claim.real_root
    for name in claim.names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    bridges: list[Path] = []
    for number, (name, data) in enumerate(data_files.items()):
        if data and (root / name).exists():
            bridges += _bridge(stage, name, data, root / name, f"{stage.name}.{number}.data")
    for name in claim.names:
        (stage / name).replace(root / name)
    for bridge in bridges:
        bridge.unlink()


def _bridge(stage: Path, name: str, data: Sequence[str], target: Path, stem: str) -> list[Path]:
    """Replace the old model by a new one that reads its data under temporary names, which are returned.

    A model and its data cannot be renamed together. With this step between, the model file matches its data at
    every instant.
    """
    temporary = serialize.chunk_names(stem, len(data))
    bridges = {stage / own: target.with_name(other) for own, other in zip(data, temporary, strict=True)}
    locations = {own.name: bridge.name for own, bridge in bridges.items()}
    interim_model = stage / f"{STAGE}bridge"
    try:
        external = onnx.load_model_from_string((stage / name).read_bytes())
        interim_model.write_bytes(serialize.relocated(external, locations).SerializeToString())
        _flush(interim_model)
        for own, bridge in bridges.items():
            _link_or_copy(own, bridge)
        interim_model.replace(target)
    except OSError:
        for bridge in bridges.values():
            bridge.unlink(missing_ok=True)
        raise
    return list(bridges.values())


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        _flush(target)
