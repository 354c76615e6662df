"""SmolLM2-135M on the CPU: the export, the model builder's graphs, and the fused forms, side by side.

Usage: model_speed.py [fp32] [int4] [ragged] [costs] [PLOT.png]
"""

from __future__ import annotations

import math
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from common import FUSER, ROOT, exported, measured, print_table, quietly

SHARED = "--shared-buffer"
LAST = "--last-token-logits"
FORMS = {
    "default": [],
    "any": [LAST],
    "compact": ["--padding", "compact", SHARED, LAST],
    "skip": ["--skip-padding", SHARED, LAST],
    "skip, 1.32": ["--skip-padding", SHARED, LAST, "--ort-version", "1.32"],
    "genai": ["--layout", "genai", LAST],
    "genai, no guards": ["--layout", "genai", LAST, "--no-guard"],
    "genai, not lean": ["--layout", "genai", LAST, "--no-lean"],
}
CONTEXTS = {128: (7, 31), 2048: (3, 15), 8000: (3, 11)}  # how many fresh sessions, and how many steps in each
PROMPT, LONG_PROMPT = 1024, 4096
RAGGED = (512, 40, 300, 96, 180, 64, 410, 130)
STARTS = 9
ONE_PROMPT = f"""
import sys, time, numpy, onnxruntime
sys.path.append({str(ROOT / "tests")!r})
from support.decoder import Decoder, script
start = time.perf_counter()
decoder = Decoder(onnxruntime.InferenceSession(sys.argv[1]), 64)
print(time.perf_counter() - start)
if sys.argv[2:]:
    decoder.reset(1)
    decoder.run(script(numpy.ones((1, int(sys.argv[2])), numpy.int64), [])[0])
"""


def model(name: str, scratch: Path, int4: bool = False) -> Path:
    if name == "export":
        return exported("smollm2")
    if name not in FORMS:
        return exported(name.replace("builder", "builder-int4") if int4 else name)
    folder = scratch / f"{list(FORMS).index(name)}{'-int4' * int4}"
    if not folder.exists():
        lossy = ["--precision", "int4", "--no-calibrate"] if int4 else []
        quietly(*FUSER, "fuse", exported("smollm2").parent, "-o", folder, "--no-verify", *FORMS[name], *lossy)
    return folder / "model.onnx"


def timed(models: dict[str, Path], repeats: int, **workloads: object) -> list:
    """Where a session and its cache land in memory moves a decode by a tenth, so all of it is repeated."""
    import gqa_fuser

    names = {str(path): name for name, path in models.items()}
    runs = [gqa_fuser.bench(list(models.values()), **workloads).timings for _ in range(repeats)]
    middles = [sorted(each, key=lambda timing: timing.median_ms or 0)[repeats // 2] for each in zip(*runs, strict=True)]
    return [replace(timing, model=names[timing.model]) for timing in middles]


def row(title: str, timings: list, peers: tuple[str, ...] = ("builder", "builder-gate-up")) -> list[str]:
    """Each model with its faster kind of cache, over the fastest peer. The builder's graphs give the last logits."""
    best: dict[str, float] = {}
    for timing in timings:
        best[timing.model] = min(best.get(timing.model, math.inf), timing.median_ms or math.inf)
    peer = min(ms for name, ms in best.items() if name in peers)
    return [title, *(f"{ms:,.1f} ms, {peer / ms:.2f}x" for ms in best.values())]


def speeds(models: dict[str, Path], plot_file: Path | None = None) -> None:
    steps = [
        timing
        for past, (repeats, rounds) in CONTEXTS.items()
        for timing in timed(models, repeats, contexts=[past], prompts=(), rounds=rounds)
    ]
    rows = [row(f"Decode after {past:,}", [each for each in steps if each.past == past]) for past in CONTEXTS]
    rows.append(row(f"Prompt of {PROMPT:,}", timed(models, 1, contexts=(), prompts=[PROMPT], rounds=7)))
    print_table(["", *models], rows)
    if plot_file:
        from gqa_fuser.cli import plot
        from gqa_fuser.report import BenchReport

        shown = dict.fromkeys(["export", "builder", "default"], 0.0)
        drawn = [each for each in steps if each.model in shown and (each.model, each.cache) != ("builder", "growing")]
        plot.draw(BenchReport("CPUExecutionProvider", "", shown, tuple(drawn)), plot_file)


def fp32(scratch: Path) -> None:
    names = ("export", "builder-all-logits", "default", "builder", "builder-gate-up", "any", "compact", "skip")
    plot_file = next((Path(word) for word in sys.argv[1:] if "." in word), None)
    speeds({name: model(name, scratch) for name in names}, plot_file)


def int4(scratch: Path) -> None:
    speeds({name: model(name, scratch, int4=True) for name in ("builder", "builder-gate-up", "any", "compact", "skip")})


def ragged(scratch: Path) -> None:
    """The builder's graph is wrong for padding on the left, so it is timed for the right only."""
    rows = []
    ours = ("skip", "skip, 1.32")
    for title, is_int4 in (("float32", False), ("4 bits", True)):
        models = {name: model(name, scratch, is_int4) for name in ("builder", *ours)}
        right = timed(models, 1, contexts=(), prompts=(), batch=RAGGED, rounds=2)
        left = timed(
            {name: models[name] for name in ours}, 1, contexts=(), prompts=(), batch=RAGGED, pad="left", rounds=2
        )
        peer = [timing for timing in right if timing.model == "builder"]
        rows += [row(f"{title}, padded on the right", right), row(f"{title}, padded on the left", peer + left)]
    print_table(["", "builder", *ours], rows)


def costs(scratch: Path) -> None:
    names = ("export", "builder", "genai", "genai, no guards", "genai, not lean")
    models = {name: model(name, scratch) for name in names}
    program = [sys.executable, "-c", ONE_PROMPT]
    rounds = [[float(quietly(*program, path)) for path in models.values()] for _ in range(STARTS)]
    count = "import onnx, sys; print(f'{len(onnx.load(sys.argv[1], load_external_data=False).graph.node):,}')"
    rows = [
        ["Nodes", *(quietly(sys.executable, "-c", count, path).strip() for path in models.values())],
        ["Session creation, s", *(f"{statistics.median(samples):.2f}" for samples in zip(*rounds, strict=True))],
        [
            f"Peak MB at {LONG_PROMPT:,} tokens",
            *(f"{measured(*program, path, LONG_PROMPT)[1]:,.0f}" for path in models.values()),
        ],
    ]
    print_table(["", *models], rows)


if __name__ == "__main__":
    parts = (costs, fp32, int4, ragged)  # a child starts with its parent's peak memory, so the costs go first
    with tempfile.TemporaryDirectory() as folder:
        for part in [part for part in parts if part.__name__ in sys.argv[1:]] or parts:
            part(Path(folder))
