"""Time one layer of each kind of cache and mask, at a real model's shape, before and after fusing.

Usage: cache_kinds.py [NAME ...]. Each ratio is the export's best time over the fused layer's, so above 1 is a gain.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import RECIPES, STORE, environment, print_table, quietly

import gqa_fuser
from gqa_fuser import Options

CONTEXT, PROMPT, ROUNDS = 4096, 1024, 15
NEWEST = "1.32"
# By the case of export_layers.py: what it is, and the options.
KINDS = {
    "trimmed": ("Trimmed cache: Gemma 3 4B", Options()),
    "window": ("`--window-cache`: Gemma 3 4B", Options(window_cache=True)),
    "static": ("Static cache of 8,192, ScatterND: Llama 3.2 1B", Options(shared_buffer=True)),
    "tensorscatter": ("The same with TensorScatter and Attention", Options(shared_buffer=True)),
    "shared": ("Shared KV, an owner and a reader: Gemma 4 E2B", Options()),
    "shared-newest": (f"The same for {NEWEST}", Options(ort_version=NEWEST)),
    "latent": ("Latent cache: DeepSeek-V2-Lite", Options()),
    "narrow-grouped": ("Narrower values, 16 heads to a KV head: MiMo-V2-Flash", Options()),
    "narrow-pairs": ("The same with 2 heads to a KV head", Options()),
    "narrow": ("The same with 1, under `--pad-values`: DeepSeek-V2-Lite", Options(pad_values=True)),
    "mask4d": ("4-D mask: Qwen3 0.6B", Options(ort_version=NEWEST)),
    "image": ("Image spans: Gemma 3 4B", Options(ort_version=NEWEST)),
    "encoder": ("Encoder: ModernBERT-base", Options(ort_version=NEWEST)),
}


def exported(name: str) -> Path:
    model = STORE / "layers" / name / "model.onnx"
    if not model.exists():
        quietly(environment("current"), RECIPES / "export_layers.py", STORE / "layers", name)
    return model


def row(name: str, folder: Path) -> list[str]:
    title, options = KINDS[name]
    original = exported(name.removesuffix("-newest"))
    fused = folder / f"{name}.onnx"
    if not gqa_fuser.fuse(original, fused, options).report.ok:
        return [title, "not fused", "", ""]
    timings = gqa_fuser.bench([original, fused], contexts=[CONTEXT], prompts=[PROMPT], rounds=ROUNDS).timings

    def cell(new: int, cache: str) -> str:
        timed = [each for each in timings if each.new == new and each.median_ms]
        before = [each.median_ms for each in timed if each.model == str(original)]
        after = [each.median_ms for each in timed if each.model == str(fused) and each.cache == cache]
        return f"{min(before):.1f} / {after[0]:.1f} = {min(before) / after[0]:.2f}" if before and after else "-"

    return [title, cell(PROMPT, "growing"), cell(1, "growing"), cell(1, "shared")]


def main() -> None:
    header = ["Kind", f"Prompt of {PROMPT:,}", f"Decode at {CONTEXT:,}", "With a shared buffer"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, [row(name, Path(folder)) for name in sys.argv[1:] or KINDS])


if __name__ == "__main__":
    main()
