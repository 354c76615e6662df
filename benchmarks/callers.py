"""What it costs to serve any caller, beside a declared one: SmolLM2's decode steps on the CPU, over the export's.

python benchmarks/callers.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from common import exported, print_table

import gqa_fuser
from gqa_fuser import Options

FORMS = {
    "Default": Options(),
    "`--padding compact`": Options(padding="compact"),
    "With `--shared-buffer`": Options(padding="compact", shared_buffer=True),
}
CONTEXTS = (128, 2048, 8000)


def main() -> None:
    export = exported("smollm2")
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{number}.onnx") for number, name in enumerate(FORMS)}
        for name, path in paths.items():
            gqa_fuser.fuse(export, path, FORMS[name])
        timings = gqa_fuser.bench([export, *paths.values()], contexts=CONTEXTS, prompts=(), rounds=15).timings
    times = {(each.model, each.cache, each.past): each.median_ms for each in timings}
    rows = [
        [f"{cache.capitalize()}, after {past:,}"]
        + [f"{times[str(export), 'growing', past] / times[str(path), cache, past]:.2f}x" for path in paths.values()]
        for cache in ("growing", "shared")
        for past in CONTEXTS
    ]
    print_table(["Cache", *FORMS], rows)


if __name__ == "__main__":
    main()
