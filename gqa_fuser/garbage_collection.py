"""Keep Python's cycle collector from scanning a large graph's objects again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 50_000  # between two collections. Python's own threshold is 700 to 2,000
_YOUNG_COLLECTIONS = 50  # before their survivors are scanned again


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Raise the collector's threshold for the duration of a block or a decorated call, and then restore it.

    A threshold that is higher already, as inside another such call, is left alone. So is 0, which turns collection off.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(_NEW_OBJECTS, _YOUNG_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
