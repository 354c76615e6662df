"""Swap two folders in one step, which Linux can do and Python has no function for."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

_AT_FDCWD = -100  # from <fcntl.h>: a relative path starts at the working directory
_RENAME_EXCHANGE = 2  # from <linux/fs.h>


def exchange(first: Path, second: Path) -> bool:
    """False, with nothing changed, where the system or the file system cannot do it."""
    if sys.platform != "linux":
        return False
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    status: int = rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return status == 0
