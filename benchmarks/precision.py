"""SmolLM2-135M in 4 bits beside the model builder's, and what the other lossy options cost.

Usage: precision.py [smollm2] [large]. The divergences are measured on ordinary English: benchmarks/prose.txt.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import FUSER, ROOT, exported, measured, print_table

PROSE = ROOT / "benchmarks/prose.txt"
FORMS = {
    "int4": ["--precision", "int4"],
    "int4, not calibrated": ["--precision", "int4", "--no-calibrate"],
    "int8": ["--precision", "int8"],
    "fp16": ["--precision", "fp16"],
    "cache int8": ["--kv-cache", "int8"],
    "cache int4": ["--kv-cache", "int4"],
}
PROMPT, TOKENS = 32, 96


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("model.onnx*")) / 1e6


def smollm2(scratch: Path) -> None:
    export = exported("smollm2").parent
    folders = {"builder int4": exported("builder-int4").parent}
    seconds = {"builder int4": "-"}
    for number, (name, options) in enumerate(FORMS.items()):
        folders[name] = scratch / str(number)
        time, _ = measured(*FUSER, "fuse", export, "-o", folders[name], "--layout", "genai", *options)
        seconds[name] = f"{time:.0f}"

    from gpu_speed import race

    import gqa_fuser

    times = race(None, {name: folders[name] for name in ("builder int4", "int4")}, PROMPT, TOKENS, rounds=15)
    rows = []
    for name, folder in folders.items():
        loss = gqa_fuser.verify(export, folder, lossy=True, prompts=PROSE).loss
        speed = f"{times['builder int4'][1] / times[name][1]:.2f}x" if name in times else "-"
        rows.append(
            [name, f"{megabytes(folder):.1f}", f"{loss.divergence:.2g}", f"{loss.agreement:.1%}", speed, seconds[name]]
        )
    print_table(["", "MB", "KL divergence", "Top-1 agreement", "Decode speed", "Seconds to write"], rows)


def large(scratch: Path) -> None:
    rows = []
    for name in ("fp16", "int4, not calibrated"):
        time, peak = measured(*FUSER, "fuse", exported("large"), "-o", scratch / "large", "--force", *FORMS[name])
        rows.append([name, f"{megabytes(scratch / 'large'):,.0f}", f"{time:.0f}", f"{peak:,.0f}"])
    print_table(["From 2.7 GB", "MB", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in (large, smollm2):  # a child starts with its parent's peak memory, so the large one goes first
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(folder))
