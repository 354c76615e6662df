"""Reshape without a size that is computed at run time."""

from __future__ import annotations

from gqa_fuser.facts.tensor_info import Shape


def constant_shape(before: Shape, after: Shape) -> list[int] | None:
    """Reshape's second input: 0 keeps an axis, and -1 is what is left."""
    sizes = []
    for axis, size in enumerate(after):
        if before[axis : axis + 1] == (size,):
            sizes.append(0)
        else:
            sizes.append(size if isinstance(size, int) and size else -1)
    return sizes if sizes.count(-1) < 2 else None
