"""SmolLM2 with `--precision w8a8`, beside the model builder's graphs and `--precision int8`.

The loss is measured on benchmarks/prose.txt.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort
from common import ROOT, export_folder, fused, print_table
from model_speed import LAST, RAGGED, SHARED
from steps import one_step
from turns import add_timing_options, in_turns, milliseconds, session_options

SIZES = {"135M": "", "360M": "-360m"}  # with the part of an export's name that tells them apart
W8A8 = ("--precision", "w8a8", LAST)
FORMS = {
    "int8": ("--precision", "int8", LAST),
    "w8a8": W8A8,
    "w8a8, genai": (*W8A8, "--layout", "genai"),
    "w8a8, skip": (*W8A8, "--skip-padding", SHARED),
    "w8a8, skip, 1.32": (*W8A8, "--skip-padding", SHARED, "--ort-version", "1.32"),
}
PEERS = ("builder", "builder-int4")
# Each row: its lengths, its past, the peers of which the faster counts, and the forms to hold against that.
ROWS = {
    **{f"Prompt of {new:,}": ([new], 0, PEERS, ("w8a8", "w8a8, genai")) for new in (128, 512, 1024)},
    "Ragged batch": (RAGGED, 0, PEERS, ("w8a8, skip", "w8a8, skip, 1.32")),
    **{f"Decode after {past:,}": ([1], past, ("int8",), ("w8a8",)) for past in (128, 2048)},
}


def folder_of(name: str, size: str) -> Path:
    if name in PEERS:
        return export_folder(name.replace("builder", f"builder{SIZES[size]}"))
    return fused(f"smollm2{SIZES[size]}", *FORMS[name])


def speeds(size: str, asked: argparse.Namespace) -> list[list[str]]:
    paths = {name: folder_of(name, size) / "model.onnx" for name in (*PEERS, *FORMS)}
    if asked.prepare:
        return []
    sessions = {name: ort.InferenceSession(path, session_options(asked.threads)) for name, path in paths.items()}
    rows = []
    for title, (lengths, past, peers, forms) in ROWS.items():
        steps = {name: one_step(sessions[name], lengths, past) for name in (*peers, *forms)}
        for step in [*steps.values()] * 2:  # onnxruntime allocates anew in the first two runs of a size
            step()
        times = in_turns(steps, asked.threads, asked.seconds)
        peer = min(peers, key=times.__getitem__)
        ratios = [f"{times[peer] / times[name]:.2f}x" if name in forms else "" for name in list(FORMS)[1:]]
        rows.append([size, title, f"{peer}, {milliseconds(times[peer])}", *ratios])
    return rows


def losses(sizes: Sequence[str]) -> None:
    import gqa_fuser

    rows = []
    for size in sizes:
        export = export_folder(f"smollm2{SIZES[size]}")
        for name in ("int8", "w8a8"):
            found = gqa_fuser.verify(
                export, folder_of(name, size), lossy=True, prompts=ROOT / "benchmarks/prose.txt"
            ).loss
            rows.append([size, name, f"{found.divergence:.2g}", f"{found.agreement:.1%}"])
    print_table(["Model", "", "KL divergence", "Top-1 agreement"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--loss", action="store_true", help="measure the loss instead of the speed")
    add_timing_options(parser, seconds=12)
    asked = parser.parse_args()
    if asked.loss:
        losses(asked.sizes)
    elif rows := [row for size in asked.sizes for row in speeds(size, asked)]:
        forms = ["w8a8", "With `--layout genai`", "With `--skip-padding`", "And `--ort-version 1.32`"]
        print_table(["Model", "Work", "Peer", *forms], rows)


if __name__ == "__main__":
    main()
