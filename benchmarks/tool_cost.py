"""The time and memory of `gqa-fuser fuse`, verification included. The runs take turns; each figure is a median."""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

from common import FUSER, exported, measured, print_table

ROUNDS = 3
BARE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"


def main() -> None:
    models = {name: exported(name) for name in ("smollm2", "large", "layers30", "layers300")}
    fuse = [*FUSER, "fuse", "--packed-qkv"]
    runs = {
        "`onnx.load` and `onnx.save`, SmolLM2": [sys.executable, "-c", BARE, models["smollm2"]],
        **{f"`fuse`, {name}": [*fuse, path, "-o"] for name, path in models.items()},
        "`--help`": [*FUSER, "--help"],
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, words in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                samples[name].append(measured(*words, Path(folder, "out.onnx")))
    medians = {name: list(map(statistics.median, zip(*found, strict=True))) for name, found in samples.items()}
    print_table(["", "Seconds", "Peak MB"], [[name, f"{s:.2f}", f"{mb:,.0f}"] for name, (s, mb) in medians.items()])
    bare, small, _, shallow, deep, _ = medians.values()
    print(f"SmolLM2: {small[0] / bare[0]:.2f}x the time of load and save,", end=" ")
    print(f"{small[1] * 1e6 / models['smollm2'].stat().st_size:.2f}x the file's size in memory.")
    print(f"300 layers: {deep[0] / shallow[0]:.1f}x the time of 30.")


if __name__ == "__main__":
    main()
