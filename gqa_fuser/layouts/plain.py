"""A single file, or a plain folder with the export's config and tokenizer files, as optimum loads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination
from gqa_fuser.files.serialize import needs_data_file, starts_faster_mapped
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.block import AttentionBlock

MODEL = "model.onnx"
_SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*processor_config.json",
    "*.model",
    "*.tiktoken",
    "normalizer.json",
    "*.onnx_adapter",
)
# optimum reads the head size from config.json for these families, and takes hidden size / heads for the others.
_OPTIMUM_READS_HEAD_DIM = ("gemma", "gemma3", "gemma3_text", "gpt_oss", "nemotron")


def is_file_name(output: Path) -> bool:
    return output.suffix.lower() == ".onnx"


def side_files(folder: Path | None) -> dict[str, Path | bytes]:
    if folder is None:
        return {}
    found = [path for pattern in _SIDE_FILES for path in folder.glob(pattern)]
    return {path.name: path for path in sorted(found) if path.is_file() and not _is_of_a_graph(path.name)}


def _is_of_a_graph(name: str) -> bool:
    return ".onnx" in name.removesuffix(".onnx_adapter")


def plain(model: Model, output: Path, config: Config, kept_name: str | None = None) -> Destination:
    is_file = is_file_name(output) and kept_name is None
    name = output.name if is_file else kept_name or MODEL
    has_data = needs_data_file(model) if is_file else starts_faster_mapped(model)
    data = f"{name}_data" if has_data else None
    if is_file:
        return Destination(output.parent, name, data)
    return Destination(output, name, data, is_folder=True, extras=side_files(config.folder))


def optimum_warnings(config: Config, blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    if config.entries.get("model_type") in _OPTIMUM_READS_HEAD_DIM:
        return
    hidden = config.count("hidden_size", "d_model")
    heads = config.count("num_attention_heads", "num_heads")
    size = next((block.head_size for block in blocks if block.has_past), None)
    if not hidden or not heads or not size:
        return
    assumed = hidden // heads
    if assumed != size:
        setting = f"embed_size_per_head = {size}`"
        is_paired = config.entries.get("is_encoder_decoder") is True
        where = f"`{setting} on `model.decoder` and any `model.decoder_with_past`" if is_paired else f"`model.{setting}"
        yield (
            f"optimum takes the head size to be {assumed} (hidden size / heads), so it cannot run this model, fused or "
            f"not. After loading it, set {where}."
        )
