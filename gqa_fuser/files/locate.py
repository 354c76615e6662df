"""From the path that a user gives to the model file, and a plain diagnosis of files that are something else."""

from __future__ import annotations

from pathlib import Path

from gqa_fuser.errors import InputError, UsageError

_EXPORT = "Export the model to ONNX first, for example with `optimum-cli export onnx`."
_CHECKPOINTS = ("*.safetensors", "*.gguf", "pytorch_model*.bin")
_EXPORT_MARKS = ("config.json", "tokenizer.json", "tokenizer_config.json")


def find_model(path: Path) -> Path:
    """`path` itself, or the only model in that folder or in its `onnx` subfolder."""
    if path.is_file():
        return path
    if not path.is_dir():
        if path.exists():
            raise InputError(f"{path} is not a regular file. Give an .onnx file or an export folder.")
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise InputError(f"{path} {cause}. Give an .onnx file or an export folder.")
    found = sorted(
        file
        for folder in filter(Path.is_dir, (path, path / "onnx"))
        for file in folder.iterdir()  # unlike glob, this raises for a folder that cannot be read
        if file.suffix.lower() == ".onnx" and not file.name.startswith(".") and not file.is_dir()
    )
    if len(found) > 1:
        listing = ", ".join(str(file.relative_to(path)) for file in found)
        raise UsageError(f"{path} holds several models: {listing}. Give the path of one.")
    if not found:
        checkpoint = any(any(path.glob(pattern)) for pattern in _CHECKPOINTS)
        advice = f"It looks like a checkpoint. {_EXPORT}" if checkpoint else "Give an export folder or a file."
        raise InputError(f"{path} holds no .onnx file. {advice}")
    return find_model(found[0])


def export_folder(model_file: Path) -> Path:
    """The folder with the model's config and tokenizer files: its own, or the one above an `onnx` folder."""
    folder = model_file.absolute().parent
    candidates = (folder, folder.parent) if folder.name == "onnx" else ()
    return next((each for mark in _EXPORT_MARKS for each in candidates if (each / mark).exists()), folder)


def reject_other_formats(path: Path) -> None:
    """Raise if the file's first bytes show that it is not an ONNX model."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise InputError(f"{path} is empty. Export or download it again.")
    reject_lfs_pointer(path)
    if head.startswith(b"GGUF"):
        raise InputError(f"{path} is a GGUF file, not an ONNX model. {_EXPORT}")
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        raise InputError(f"{path} is a safetensors checkpoint, not an ONNX model. {_EXPORT}")
    if head.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a PyTorch checkpoint, not an ONNX model. {_EXPORT}")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, not an ONNX model. Download the raw file, not the page that shows it.")
    if head[4:8] == b"ORTM":
        raise InputError(f"{path} is in onnxruntime's .ort format. Fuse the .onnx file, then convert that again.")


def reject_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
