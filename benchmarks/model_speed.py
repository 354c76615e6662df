"""SmolLM2-135M in fp32 on the CPU: the export, the model builder's graph, and three fused forms, side by side.

Usage: model_speed.py [PLOT.png]
"""

from __future__ import annotations

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from common import FUSER, ROOT, exported, measured, print_table, quietly

FORMS = {
    "default": [],
    "right": ["--padding", "right"],
    "right, last token": ["--padding", "right", "--last-token-logits"],
}
CONTEXTS, PROMPT, LONG_PROMPT = (128, 2048, 4096, 8000), 1024, 4096
REPEATS = 5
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


def costs(models: dict[str, Path]) -> None:
    program = [sys.executable, "-c", ONE_PROMPT]
    rounds = [[float(quietly(*program, path)) for path in models.values()] for _ in range(REPEATS)]
    seconds = [f"{min(samples):.2f}" for samples in zip(*rounds, strict=True)]
    peaks = [f"{measured(*program, path, LONG_PROMPT)[1]:,.0f}" for path in models.values()]
    print_table(
        ["", *models], [["Session creation, s", *seconds], [f"Peak memory at {LONG_PROMPT:,} tokens, MB", *peaks]]
    )


def speeds(models: dict[str, Path], plot_file: Path | None) -> None:
    import gqa_fuser
    from gqa_fuser.cli import plot

    paths, names = list(models.values()), {str(path): name for name, path in models.items()}
    # Where a session and its cache land in memory moves a long decode by a tenth, so all of it is repeated.
    runs = []
    for _ in range(REPEATS):
        report = gqa_fuser.bench(paths, contexts=CONTEXTS, prompts=(), rounds=11)
        runs.append(report.timings + gqa_fuser.bench(paths, contexts=(), prompts=[PROMPT], rounds=5).timings)
    middles = [sorted(each, key=lambda timing: timing.median_ms or 0)[REPEATS // 2] for each in zip(*runs, strict=True)]
    timings = [replace(timing, model=names[timing.model]) for timing in middles]
    # The export cannot share a buffer. For the others the shared one comes later, and wins.
    best = {(timing.past, timing.model): timing.median_ms or float("nan") for timing in timings}
    rows = [
        [
            f"Decode after {past:,}" if past else f"Prompt of {PROMPT:,}",
            *(f"{best[past, name]:,.1f} ms, {best[past, 'builder'] / best[past, name]:.2f}x" for name in models),
            f"{best[past, 'export'] / best[past, 'default']:.2f}x",
        ]
        for past in (*CONTEXTS, 0)
    ]
    print_table(["", *models, "default over export"], rows)
    if plot_file:
        shown = ["export", "builder", "default"]
        drawn = [t for t in timings if t.model in shown and (t.model, t.cache) != ("builder", "growing")]
        plot.draw(replace(report, timings=tuple(drawn), load_seconds=dict.fromkeys(shown, 0.0)), plot_file)


def main() -> None:
    models = {"export": exported("smollm2"), "builder": exported("builder")}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, options) in enumerate(FORMS.items()):
            models[name] = Path(folder, f"{number}.onnx")
            quietly(*FUSER, "fuse", models["export"], "-o", models[name], *options)
        costs(models)
        speeds(models, Path(sys.argv[1]) if sys.argv[1:] else None)


if __name__ == "__main__":
    main()
