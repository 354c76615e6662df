"""What each lossy option loses on SmolLM2, beside the model builder's 4 bits, and what it costs to write.

Usage: precision.py [smollm2] [smollm2-360m] [cost]. Calibration has seen none of prose.txt and unseen.toml.
"""

from __future__ import annotations

import sys
import tempfile
import tomllib
from pathlib import Path

from common import FUSER, ROOT, export_folder, fused, measured, print_table

IN_BITS = ["--precision int4", "--bits 5", "--bits 6.1"]
OTHERS = ["--precision int4 --no-calibrate", "--precision int8", "--precision w8a8", "--precision fp16"]
FORMS = {"smollm2": [*IN_BITS, *OTHERS, "--kv-cache int8", "--kv-cache int4"], "smollm2-360m": IN_BITS}
COSTS = [("smollm2", "--precision int4"), ("large", "--precision int4")]


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("model.onnx*")) / 1e6


def texts(export: Path, scratch: Path) -> dict[str, Path]:
    """The files for `verify --prompts`. A text of several lines has to be given as its tokens."""
    import numpy as np
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
    tokenizer.enable_padding()
    files = {"prose": ROOT / "benchmarks/prose.txt"}
    for kind, own in tomllib.loads((ROOT / "benchmarks/unseen.toml").read_text()).items():
        rows = tokenizer.encode_batch(own)
        files[kind] = scratch / f"{kind}.npz"
        np.savez(files[kind], input_ids=[row.ids for row in rows], attention_mask=[row.attention_mask for row in rows])
    return files


def losses(name: str, scratch: Path) -> None:
    import gqa_fuser

    export = export_folder(name)
    folders = {"The builder": export_folder(name.replace("smollm2", "builder") + "-int4-all-logits")}
    folders |= {f"`{form}`": fused(name, "--layout", "genai", *form.split()) for form in FORMS[name]}
    files = texts(export, scratch)
    rows = []
    for label, folder in folders.items():
        found = [gqa_fuser.verify(export, folder, lossy=True, prompts=file).loss for file in files.values()]
        divergences = [f"{loss.divergence:.3g}" for loss in found]
        rows.append([label, f"{megabytes(folder):.1f}", *divergences, f"{found[0].agreement:.1%}"])
    print_table([name, "MB", *(f"KL on {kind}" for kind in files), "Top-1 on prose"], rows)


def cost(scratch: Path) -> None:
    rows = []
    for name, form in COSTS:
        export, output = export_folder(name), scratch / name
        seconds, peak = measured(*FUSER, "fuse", export, "-o", output, "--force", *form.split())
        sizes = (f"{each:,.0f}" for each in (megabytes(export), megabytes(output), peak))
        rows.append([f"{name}, `{form}`", *sizes, f"{seconds:.0f}"])
    print_table(["", "MB before", "MB after", "Peak MB", "Seconds"], rows)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["cost", *FORMS]
    with tempfile.TemporaryDirectory() as folder:
        if "cost" in parts:  # first, since a child starts with its parent's peak memory
            cost(Path(folder))
        for model in (each for each in parts if each != "cost"):
            losses(model, Path(folder))
