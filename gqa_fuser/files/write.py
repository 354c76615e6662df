"""Put an output in place whole or not at all.

Everything is first written to the stage, a hidden folder on the same file system, and then renamed. What it replaces
is renamed to a second hidden folder first, and is deleted only once all of the new output is in place.
"""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files import serialize
from gqa_fuser.files.destination import STAGE, Claim, data_names
from gqa_fuser.graph.model import Model

_STAGE_TOKEN_BYTES = 4  # enough to tell apart the stages of runs that write to one folder
_OLD = ".old"  # ends the name of the folder that holds the earlier output during the renames


@contextmanager
def staged(claim: Claim, force: bool) -> Iterator[Stage]:
    """A new stage, of which nothing is left unless it is committed. `claim` has the names that are known so far."""
    claim.check(force)
    root = claim.real_root
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    stage = Stage(nearest / (STAGE + secrets.token_hex(_STAGE_TOKEN_BYTES)), claim, force)
    try:
        with claim.explained():
            stage.path.mkdir()
        yield stage
    finally:
        with _uninterrupted():
            shutil.rmtree(stage.path, ignore_errors=True)


class Stage:
    def __init__(self, path: Path, claim: Claim, force: bool) -> None:
        self.path = path
        self.data_files: dict[str, list[str]] = {}  # for each model that was added
        self._claim = claim
        self._force = force
        self._others: dict[str, None] = {}

    @property
    def names(self) -> list[str]:
        """The files that were added. Each model comes after all the files that it needs."""
        data = [name for names in self.data_files.values() for name in names]
        return [*self._others, *data, *self.data_files]

    def add(self, name: str, source: Path | bytes) -> None:
        """Add a copy of a file, or a file with that content."""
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
        """Add a model, with its weights in the file `data` beside it, or inline if that is None."""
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

    def commit(self, stale: Iterable[str] = ()) -> None:
        """Put the files in place. Those that are `stale` leave with the files that are replaced."""
        claim = replace(self._claim, names=self.names).dropping(stale)
        claim.check(self._force)  # another run may have written there meanwhile
        claim.require_no_stale_config()
        with claim.explained():
            _prepare_to_replace(self.path, claim)
            with _uninterrupted():
                _move_into_place(self.path, claim)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        path = self.path / name
        with self._claim.explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path


def _prepare_to_replace(stage: Path, claim: Claim) -> None:
    """If there are old files, flush the new ones to the disk and give them the same permissions."""
    root = claim.real_root
    replaced = [name for name in claim.names if (root / name).exists()]
    for name in claim.names if replaced else ():
        with (stage / name).open("rb+") as file:
            os.fsync(file.fileno())
    for name in replaced:
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(root / name, stage / name)


def _move_into_place(stage: Path, claim: Claim) -> None:
    root = claim.real_root
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        stage.rename(root)
        return
    if _holds_nothing_else(claim):
        with suppress(OSError):  # a mount point, or a folder or parent that is not ours
            _replace_folder(stage, root)
            return
    _replace_files(stage, root, claim.names, claim.stale)


def _holds_nothing_else(claim: Claim) -> bool:
    """True if the output is a folder in which no file would outlive the write, and this process does not stand."""
    if not claim.is_folder:
        return False
    root = claim.real_root
    files = {root / name for name in (*claim.names, *claim.stale)}
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(root) and folder.exists()}
    if any(folder.is_symlink() or folder.samefile(os.curdir) for folder in folders):
        return False
    present = (path for folder in folders for path in folder.iterdir())
    return all(path in files or path in folders or path.name.startswith(STAGE) for path in present)


def _replace_folder(stage: Path, root: Path) -> None:
    """Let the stage, which lies inside the folder, take its place, its owner and its permissions."""
    owner = root.stat()
    if (owner.st_uid, owner.st_gid) != (stage.stat().st_uid, stage.stat().st_gid):
        shutil.chown(stage, owner.st_uid, owner.st_gid)
    shutil.copystat(root, stage)
    os.utime(stage)
    beside = root.with_name(stage.name)
    old = root.with_name(stage.name + _OLD)
    _rename_all([(stage, beside), (root, old), (beside, root)])
    shutil.rmtree(old, ignore_errors=True)


def _replace_files(stage: Path, root: Path, names: Sequence[str], stale: Sequence[str]) -> None:
    """The old models leave first and the new ones come last, so that no model ever lies beside another's files."""
    old = stage.with_name(stage.name + _OLD)
    is_atomic = len(names) == 1
    leaving = [(root / name, old / name) for name in reversed(names) if os.path.lexists(root / name) and not is_atomic]
    leaving += [(root / name, old / name) for name in stale]
    try:
        _rename_all([*leaving, *((stage / name, root / name) for name in names)])
    except OSError:
        if not any(os.path.lexists(aside) for _, aside in leaving):
            shutil.rmtree(old, ignore_errors=True)
        raise
    shutil.rmtree(old, ignore_errors=True)


def _rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename each source to its target. If one fails, undo the earlier ones."""
    for count, (source, target) in enumerate(moves):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
        except OSError:
            for origin, moved in reversed(moves[:count]):
                moved.replace(origin)
            raise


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
