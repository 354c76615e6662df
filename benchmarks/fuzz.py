"""Fuse generated decoders, and compare each with its original by the tests' own judge.

python benchmarks/fuzz.py 0 10000 --workers 2
python benchmarks/fuzz.py --show 17
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import onnx
from common import STORE
from support.fuzz import trial
from support.fuzz.case import draw
from support.fuzz.model import build

SEEDS_PER_TASK = 5
STATUSES = ("fused", "partly fused", "refused", "usage error", "crashed")


def outcome_of(seed: int) -> trial.Outcome:
    return trial.run(draw(seed))


def show(seed: int) -> bool:
    case = draw(seed)
    print(case, case.variant, case.spelling, sep="\n")
    model, interface = build(case)
    STORE.mkdir(parents=True, exist_ok=True)
    path = STORE / f"fuzz-{seed}.onnx"
    onnx.save(model, path)
    print(f"Saved as {path}")
    for built, shown in interface.names.items():
        if built != shown:
            print(f"  {built} is called {shown}")
    outcome = trial.run(case)
    print(outcome.status, *outcome.refusals, *outcome.verdicts, sep="\n  ")
    return not outcome.failures


def sweep(seeds: range, workers: int) -> bool:
    started = time.monotonic()
    counts: Counter[str] = Counter()
    failed = 0
    plain: list[bool] = []  # whether each case that is not narrowed was fused in every layer
    with ProcessPoolExecutor(workers) as pool:
        for seed, outcome in zip(seeds, pool.map(outcome_of, seeds, chunksize=SEEDS_PER_TASK), strict=True):
            counts += outcome.counts
            if not draw(seed).is_narrowed:
                plain.append(outcome.status == "fused")
            if outcome.failures:
                failed += 1
                print(f"{seed}: {outcome.failures[0]} | {draw(seed)}", flush=True)
    print_table("Cases", STATUSES, counts)
    print_table("Feeds", sorted(counts.keys() - {*STATUSES, *trial.FAILURES}), counts)
    print_table("Failures", trial.FAILURES, counts)
    share = sum(plain) / max(len(plain), 1)
    print(f"\n{failed:,} of {len(seeds):,} cases failed, in {time.monotonic() - started:.0f} s.")
    print(
        f"Without the narrowed ones, {share:.0%} were fused in every layer. The floor is {trial.LEAST_SHARE_FUSED:.0%}."
    )
    return not failed and share >= trial.LEAST_SHARE_FUSED


def print_table(title: str, rows: list[str] | tuple[str, ...], counts: Counter[str]) -> None:
    print(f"\n{title}")
    for row in rows:
        print(f"  {row:<28}{counts[row]:>8,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=10_000)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--show", type=int, metavar="SEED", help="explain one case, and save its model")
    arguments = parser.parse_args()
    if arguments.show is not None:
        sys.exit(0 if show(arguments.show) else 1)
    if arguments.stop <= arguments.start:
        parser.error("stop must be greater than start")
    sys.exit(0 if sweep(range(arguments.start, arguments.stop), arguments.workers) else 1)


if __name__ == "__main__":
    main()
