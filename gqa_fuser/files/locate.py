"""From the path that a user gives to the model file, and a plain diagnosis of files that are something else."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.json_file import entry, read_json

_EXPORT = "Export the model to ONNX first, for example with `optimum-cli export onnx`."
_CHECKPOINTS = ("*.safetensors", "*.gguf", "pytorch_model*.bin")
_EXPORT_MARKS = ("config.json", "tokenizer.json", "tokenizer_config.json")
_HEAD_BYTES = 64  # enough for the signature of each other format, and for the blank lines before a web page
_HUB_ID = re.compile(r"(?:(?:https?:/)?(?:huggingface\.co|hf\.co)/)?(?P<id>\w[\w.-]*/\w[\w.-]*)", re.ASCII)
_LFS_SIGNATURE = b"version https://git-lfs"


def find_model(path: Path) -> Path:
    """`path` itself, or the only model in that folder or in its `onnx` subfolder."""
    if path.is_file():
        return path
    if path.is_dir():
        return find_model(_only_model_in(path))
    _reject_hub_id(path)
    if path.exists():
        problem = "is not a regular file"
    elif path.is_symlink():
        problem = "is a link to a file that does not exist"
    else:
        problem = "does not exist"
    raise InputError(f"{path} {problem}. Give an .onnx file or an export folder.")


def _reject_hub_id(path: Path) -> None:
    match = _HUB_ID.fullmatch(path.as_posix())
    if match is None or os.path.lexists(path.parts[0]) or is_model_name(path):
        return
    raise InputError(
        f"{path} does not exist. If it is a model on the Hugging Face Hub, export it first and give that folder: "
        f"optimum-cli export onnx --model {match['id']} export/"
    )


def is_model_name(path: PurePath) -> bool:
    return path.suffix.lower() == ".onnx"


def top_models(folder: Path) -> list[Path]:
    """The models in the folder itself and in its `onnx` subfolder."""
    return sorted([*_models_in(folder), *_models_in(folder / "onnx")])


def models_below(folder: Path) -> list[Path]:
    """The top models of each readable subfolder other than `onnx`."""
    found = []
    for child in sorted(folder.iterdir()):
        if child.name != "onnx" and not child.name.startswith("."):
            with suppress(OSError):
                found += top_models(child)
    return found


def _only_model_in(folder: Path) -> Path:
    found = top_models(folder)
    if len(found) > 1:
        listing = ", ".join(str(file.relative_to(folder)) for file in found)
        raise UsageError(f"{folder} holds several models: {listing}. Give the path of one, or a folder as the output.")
    if not found:
        checkpoint = any(any(folder.glob(pattern)) for pattern in _CHECKPOINTS)
        advice = f"It looks like a checkpoint. {_EXPORT}" if checkpoint else "Give an export folder or a file."
        raise InputError(f"{folder} holds no .onnx file. {advice}")
    return found[0]


def _models_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    paths = folder.iterdir()  # unlike glob, this raises for a folder that cannot be read
    visible = [path for path in paths if not path.name.startswith(".")]
    return [path for path in visible if is_model_name(path) and not path.is_dir()]


def export_folder(model_file: Path) -> Path:
    """The folder with the model's config and tokenizer files: its own, or the one above an `onnx` folder.

    A genai_config.json may name a decoder in a subfolder, and then its folder is the one.
    """
    folder = model_file.absolute().parent
    if _genai_decoder_of(folder.parent) == model_file.absolute():
        return folder.parent
    if folder.name != "onnx":
        return folder
    for mark in _EXPORT_MARKS:
        for candidate in (folder, folder.parent):
            if (candidate / mark).exists():
                return candidate
    return folder


def _genai_decoder_of(folder: Path) -> Path | None:
    try:
        name = entry(read_json(folder / "genai_config.json"), "model", "decoder", "filename")
    except (InputError, OSError):  # it is not known to be this model's, so it is no fault of this model
        return None
    return folder / name if isinstance(name, str) else None


def reject_other_formats(path: Path) -> None:
    """Raise if the file's first bytes show that it is not an ONNX model."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise InputError(f"{path} is empty. Export or download it again.")
    reject_lfs_pointer(path)
    if head.startswith(b"GGUF"):
        raise InputError(f"{path} is a GGUF file, not an ONNX model. {_EXPORT}")
    if head[8:9] == b"{" and head[5:8] == bytes(3):  # a small length in eight bytes, then JSON
        raise InputError(f"{path} is a safetensors checkpoint, not an ONNX model. {_EXPORT}")
    if head.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a PyTorch checkpoint, not an ONNX model. {_EXPORT}")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, not an ONNX model. Download the raw file, not the page that shows it.")
    if head[4:8] == b"ORTM":
        raise InputError(f"{path} is in onnxruntime's .ort format. Fuse the .onnx file, then convert that again.")


def reject_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
