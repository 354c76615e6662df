"""The user's own samples: a text file, or an .npz file with an array for each of some inputs."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import InputError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.verification.generator import encoder_inputs, fits, vocabulary

Arrays = Mapping[str, Array]
Rows = Literal["all", "first", "last"]

_MIB = 2**20
_MOST_TEXT_BYTES = 16 * _MIB
_MOST_ARRAY_BYTES = 1024 * _MIB  # unpacked
_MOST_ROWS = 32
_HELD_OUT = 4  # one row in so many
_HOW_TO_SAVE = "Save the inputs by name, as in numpy.savez(FILE, input_features=array)."
_FROM_THE_TOKENS = {Role.STATE, Role.BRANCH, Role.SLOTS, Role.OFFSET, Role.FILLED, Role.SCORE_MASK}


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def read_lines(path: Path) -> list[str]:
    """The lines of a text file that are not blank."""
    try:
        if path.stat().st_size > _MOST_TEXT_BYTES:
            raise InputError(
                f"{path} is over {_MOST_TEXT_BYTES // _MIB} MiB. Only its start is used, so give just that."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Arrays go in a file named .npz.") from error
    if "\0" in text:  # as UTF-16 has, which may decode as UTF-8 too
        raise InputError(f"{path} is not UTF-8 text (it has bytes of zero). Arrays go in a file named .npz.")
    lines = list(filter(str.strip, text.splitlines()))
    if not lines:
        raise InputError(f"{path} has no text.")
    return lines


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, which hold finite numbers. Nothing is ever unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > _MOST_ARRAY_BYTES:
                raise InputError(
                    f"{path} holds over {_MOST_ARRAY_BYTES // _MIB:,} MiB. Only {_MOST_ROWS} rows are used, so give "
                    "just those."
                )
            arrays = {member.filename.removesuffix(".npy"): _array(path, archive, member) for member in members}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is not an .npz file, which is a zip archive ({error}). {_HOW_TO_SAVE}") from error
    if not arrays:
        raise InputError(f"{path} holds no arrays. {_HOW_TO_SAVE}")
    return arrays


def _array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    what = f"'{member.filename.removesuffix('.npy')}' in {path}"
    if not member.filename.endswith(".npy"):
        raise InputError(f"{what} is not a NumPy array. {_HOW_TO_SAVE}")
    try:
        with archive.open(member) as file:
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header or stream raises a dozen classes, MemoryError among them
        if "allow_pickle" in str(error):
            raise InputError(
                f"{what} holds pickled Python objects, which are never loaded. Pad the rows to one length, and save "
                "them as one array of numbers."
            ) from error
        raise InputError(f"{what} is damaged ({error or type(error).__name__}). Save the file again.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} has the type {array.dtype}, and not real numbers. Save the model's own inputs.")
    if not array.size:
        raise InputError(f"{what} is empty: its shape is {list(array.shape)}.")
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
        if not np.isfinite([array.min(), array.max()]).all():
            raise InputError(f"{what} holds NaN or infinity, or a number that is too large for float32.")
    return array


def chosen_rows(arrays: Arrays, rows: Rows) -> dict[str, Array]:
    """The first rows of these arrays: all, or those for calibration, or the last few, which are for the loss.

    A single row goes to calibration, and leaves none for the loss. Arrays whose first axes differ, such as an image's
    patches and its grid, cannot be divided, and nor can others be made up for them.
    """
    count = min(row_count(arrays) or 0, _MOST_ROWS)
    if count <= 1:
        return {} if count and rows == "last" else dict(arrays)
    first = count - max(count // _HELD_OUT, 1)
    return rows_of(arrays, {"all": slice(count), "first": slice(first), "last": slice(first, count)}[rows])


def row_count(arrays: Arrays) -> int | None:
    """The length of the first axis, if all the arrays agree on it."""
    counts = {array.shape[:1] for array in arrays.values()}
    return next(iter(counts.pop()), None) if len(counts) == 1 else None


def rows_of(arrays: Arrays, rows: slice | Array) -> dict[str, Array]:
    return {name: array[rows] for name, array in arrays.items()}


def arrays_for(facts: Facts, arrays: Arrays, path: Path | None) -> dict[str, Array]:
    """Those of the arrays that are inputs of this graph. Raises InputError for one that the graph cannot take."""
    tensors = [tensor for tensor in facts.index.main.inputs if tensor.name in arrays]
    for tensor in tensors:
        if problem := _problem(facts, tensor, arrays[tensor.name]):
            raise InputError(f"'{tensor.name}' in {path} {problem}.")
    own = {tensor.name: arrays[tensor.name] for tensor in tensors}
    signature = facts.signature
    if signature.tokens and own and row_count(own) is None:
        shapes = ", ".join(f"'{name}' is {list(array.shape)}" for name, array in own.items())
        raise InputError(f"The arrays in {path} differ in their number of rows: {shapes}.")
    if signature.tokens in tensors and signature.mask in tensors:
        assert signature.tokens and signature.mask
        _require_mask_of(own[signature.tokens.name], own[signature.mask.name], f"'{signature.mask.name}' in {path}")
    return own


def _problem(facts: Facts, tensor: Tensor, array: Array) -> str | None:
    info = facts[tensor]
    role = facts.signature.roles[tensor]
    if role in _FROM_THE_TOKENS and tensor not in encoder_inputs(facts):
        return "is an input that follows from the others. Leave it out"
    if not fits(facts, tensor, array.shape):
        wanted = ", ".join(str(dim) if isinstance(dim, int) else "any" for dim in info.shape or ())
        return f"has the shape {list(array.shape)}, and the model takes [{wanted}]"
    is_mask = role in (Role.MASK, Role.ENCODER_MASK)
    if (info.dtype in FLOATS) != (array.dtype.kind == "f") and not is_mask:
        wanted = "floats" if info.dtype in FLOATS else "integers"
        return f"has the type {array.dtype}, and the model takes {wanted}. Save what the model's processor gives"
    if role is Role.TOKENS and not 0 <= array.min() <= array.max() < vocabulary(facts):
        wrong = array.min() if array.min() < 0 else array.max()
        return f"has the token {wrong}, and the model takes 0 to {vocabulary(facts) - 1}"
    return None


def _require_mask_of(tokens: Array, mask: Array, what: str) -> None:
    if mask.shape != tokens.shape[:2]:
        raise InputError(f"{what} has the shape {list(mask.shape)}, and the tokens have {list(tokens.shape[:2])}.")
    if not mask.any(axis=1).all():
        raise InputError(f"{what} has a row that is all padding. Leave that row out.")
