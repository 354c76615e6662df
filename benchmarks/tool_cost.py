"""The time and memory of `gqa-fuser fuse`, verification included. The runs take turns; each figure is a median.

With --against, it compares this checkout with another, both with default options and in this Python environment.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from common import FUSER, ROOT, Usage, exported, print_table, usage_of

BARE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
# A command, which gets the output's path as its last word, and the checkout to run it in.
Run = tuple[Sequence[object], Path]


def medians(runs: Mapping[str, Run], rounds: int) -> dict[str, Usage]:
    samples: dict[str, list[Usage]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (words, checkout) in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                samples[name].append(usage_of(*words, Path(folder, "out.onnx"), folder=checkout))
    return {name: Usage(*map(statistics.median, zip(*found, strict=True))) for name, found in samples.items()}


def print_usages(usages: Mapping[str, Usage]) -> None:
    rows = [[name, f"{u.seconds:.2f}", f"{u.cpu_seconds:.2f}", f"{u.peak_mb:,.0f}"] for name, u in usages.items()]
    print_table(["", "Seconds", "CPU seconds", "Peak MB"], rows)


def alone(rounds: int) -> None:
    models = {name: exported(name).resolve() for name in ("smollm2", "large", "layers30", "layers300")}
    commands = {
        "`onnx.load` and `onnx.save`, SmolLM2": [sys.executable, "-c", BARE, models["smollm2"]],
        **{f"`fuse`, {name}": [*FUSER, "fuse", "--packed-qkv", path, "-o"] for name, path in models.items()},
        "`--help`": [*FUSER, "--help"],
    }
    usages = medians({name: (words, ROOT) for name, words in commands.items()}, rounds)
    print_usages(usages)
    bare, small, _, shallow, deep, _ = usages.values()
    print(f"SmolLM2: {small.seconds / bare.seconds:.2f}x the time of load and save,", end=" ")
    print(f"{small.peak_mb * 1e6 / models['smollm2'].stat().st_size:.2f}x the file's size in memory.")
    print(f"300 layers: {deep.seconds / shallow.seconds:.1f}x the time of 30.")


def side_by_side(other: Path, models: Sequence[Path], rounds: int) -> None:
    checkouts = {other.name: other, "this checkout": ROOT}
    for checkout in checkouts.values():  # so that neither is timed while Python compiles it
        usage_of(sys.executable, "-m", "compileall", "-q", "gqa_fuser", folder=checkout)
    for model in models:
        words = [*FUSER, "fuse", model.resolve(), "-o"]
        usages = medians({f"{model.parent.name}, {name}": (words, root) for name, root in checkouts.items()}, rounds)
        print_usages(usages)
        old, new = usages.values()
        print(
            f"{old.seconds / new.seconds:.2f}x as fast, {old.cpu_seconds / new.cpu_seconds:.2f}x in CPU time,", end=" "
        )
        print(f"in {new.peak_mb / old.peak_mb:.2f}x the memory.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="a folder with another gqa_fuser in it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", type=Path, nargs="*", help="for --against. Default: SmolLM2, and 120 tiny layers")
    given = parser.parse_args()
    if given.against is None:
        if given.models:
            parser.error("models need --against")
        alone(given.rounds)
    elif (given.against / "gqa_fuser").is_dir():
        side_by_side(
            given.against.resolve(), given.models or [exported("smollm2"), exported("layers120")], given.rounds
        )
    else:
        parser.error(f"{given.against} has no folder gqa_fuser")


if __name__ == "__main__":
    main()
