"""The time and peak memory of `gqa-fuser fuse`, verification included, with a rotary table of a million positions."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import FUSER, ROOT, measured, print_table, quietly

POSITIONS = 2**20
LIMIT_MB = 1000
HEAD_SIZES = (128, 256)
FORMS = {"RotaryEmbedding": [], "do_rotary": ["--do-rotary"]}
# In a process of its own, since a child starts with its parent's peak.
MAKE = """
import sys, onnx
sys.path.append(sys.argv[1])
from support.synthetic import Variant, build
onnx.save(build(Variant(size=int(sys.argv[2]), layers=2)), sys.argv[3])
"""


def run(size: int, flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        quietly(sys.executable, "-c", MAKE, ROOT / "tests", size, model)
        return measured(*FUSER, "fuse", model, "-o", Path(folder, "out.onnx"), "--max-positions", POSITIONS, *flags)


def main() -> None:
    rows = []
    peaks = []
    for size in HEAD_SIZES:
        for form, flags in FORMS.items():
            seconds, peak = run(size, flags)
            rows.append([size, form, f"{seconds:.1f}", f"{peak:,.0f}"])
            peaks.append(peak)
    print_table(["Head size", "Form", "Seconds", "Peak MB"], rows)
    if max(peaks) > LIMIT_MB:
        sys.exit(f"Over {LIMIT_MB:,} MB.")


if __name__ == "__main__":
    main()
