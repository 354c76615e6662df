"""SmolLM2-135M with `--precision w8a8`, beside the model builder's graphs and `--precision int8`.

Usage: integer_products.py [prompts] [decode] [ragged] [loss]. The loss is measured on benchmarks/prose.txt.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import FUSER, exported, print_table, quietly
from model_speed import LAST, RAGGED, SHARED, row, timed
from precision import PROSE, megabytes

BUILDERS = ("builder", "builder-int4")
FORMS = {
    "int8": ["--precision", "int8", LAST],
    "w8a8": ["--precision", "w8a8", LAST],
    "w8a8, genai": ["--precision", "w8a8", LAST, "--layout", "genai"],
    "w8a8, skip": ["--precision", "w8a8", LAST, "--skip-padding", SHARED],
    "w8a8, not calibrated": ["--precision", "w8a8", LAST, "--no-calibrate"],
}
PROMPTS = {128: 15, 512: 7, 1024: 5}  # the rounds for each length
CONTEXTS = (128, 2048)


def model(name: str, scratch: Path) -> Path:
    if name in BUILDERS:
        return exported(name)
    folder = scratch / str(list(FORMS).index(name))
    if not folder.exists():
        quietly(*FUSER, "fuse", exported("smollm2").parent, "-o", folder, "--no-verify", *FORMS[name])
    return folder / "model.onnx"


def prompts(scratch: Path) -> None:
    models = {name: model(name, scratch) for name in (*BUILDERS, "w8a8", "w8a8, genai")}
    rows = [
        row(f"Prompt of {length:,}", timed(models, 1, contexts=(), prompts=[length], rounds=rounds), BUILDERS)
        for length, rounds in PROMPTS.items()
    ]
    print_table(["", *models], rows)


def decode(scratch: Path) -> None:
    models = {name: model(name, scratch) for name in ("int8", "w8a8")}
    rows = [
        row(f"Decode after {past:,}", timed(models, 3, contexts=[past], prompts=(), rounds=31), ("int8",))
        for past in CONTEXTS
    ]
    print_table(["", *models], rows)


def ragged(scratch: Path) -> None:
    models = {name: model(name, scratch) for name in (*BUILDERS, "w8a8, skip")}
    timings = timed(models, 1, contexts=(), prompts=(), batch=RAGGED, rounds=2)
    print_table(["", *models], [row("Ragged batch, padded on the right", timings, BUILDERS)])


def loss(scratch: Path) -> None:
    import gqa_fuser

    rows = []
    for name in ("int8", "w8a8", "w8a8, not calibrated"):
        folder = model(name, scratch).parent
        found = gqa_fuser.verify(exported("smollm2").parent, folder, lossy=True, prompts=PROSE).loss
        rows.append([name, f"{megabytes(folder):.1f}", f"{found.divergence:.2g}", f"{found.agreement:.1%}"])
    print_table(["", "MB", "KL divergence", "Top-1 agreement"], rows)


if __name__ == "__main__":
    parts = (prompts, decode, ragged, loss)
    with tempfile.TemporaryDirectory() as folder:
        for part in [part for part in parts if part.__name__ in sys.argv[1:]] or parts:
            part(Path(folder))
