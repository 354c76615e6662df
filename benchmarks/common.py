"""What the benchmarks share: the models and exporters, made once under build/benchmarks, and process measurements."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RECIPES = ROOT / "fixtures/recipes"
STORE = Path(os.environ.get("GQA_FUSER_BENCHMARKS", ROOT / "build/benchmarks"))
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = {
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "whisper-tiny": "openai/whisper-tiny",
    "t5-small": "google-t5/t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
# The builder's options, by the end of a model's name. Without prune_lm_head it gives every token's logits.
BUILDS = {
    "": ["prune_lm_head=true"],
    "-gate-up": ["prune_lm_head=true", "fuse_mlp_gate_up=true"],
    "-all-logits": [],
}
FUSER = [sys.executable, "-m", "gqa_fuser"]

sys.path.append(str(ROOT / "tests"))  # for its judge and its browser


def quietly(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def environment(name: str) -> Path:
    """The Python of a virtual environment with that requirements file of the recipes."""
    folder = STORE / f"venv-{name}"
    if not (folder / "ready").exists():
        print(f"Installing the {name} exporters in {folder}", file=sys.stderr)
        quietly(sys.executable, "-m", "venv", folder)
        quietly(folder / "bin/pip", "install", "-r", RECIPES / f"requirements-{name}.txt")
        (folder / "ready").touch()
    return folder / "bin/python"


def export_folder(name: str) -> Path:
    """An export of CHECKPOINTS or of the recipes, or SmolLM2 from genai's model builder.

    The builder's are named `builder[-360m][-int4][a key of BUILDS]`.
    """
    folder = STORE.absolute() / name
    if any(folder.rglob("*.onnx")):
        return folder
    print(f"Making {folder}", file=sys.stderr)
    if name.startswith("builder"):
        checkpoint = CHECKPOINTS["smollm2-360m"] if "360m" in name else CHECKPOINT
        build = name.removeprefix("builder").removeprefix("-360m").removeprefix("-int4")
        words = ["-m", checkpoint, "-p", "int4" if "int4" in name else "fp32", "-e", "cpu", "-o", folder]
        words += ["-c", STORE / "builder-cache", "--extra_options", "hf_token=false", *BUILDS[build]]
        quietly(environment("current"), "-m", "onnxruntime_genai.models.builder", *words)
    elif name == "smolvlm":
        quietly(environment("current"), RECIPES / "export_smolvlm.py", folder)
    elif name in CHECKPOINTS:
        exporter = ["-m", "optimum.exporters.onnx", "--library-name", "transformers"]
        quietly(environment("optimum"), *exporter, "--model", CHECKPOINTS[name], folder)
    else:
        quietly(environment("optimum"), RECIPES / "export_real.py", STORE, name)
    return folder


def exported(name: str) -> Path:
    """The graph of an export that has only one."""
    return export_folder(name) / "model.onnx"


def fused(name: str, *flags: str, verifies: bool = False) -> Path:
    """The folder that `fuse` writes for an export. It is kept: delete STORE/fused after a change to gqa-fuser."""
    folder = STORE.absolute() / "fused" / "_".join([name, *(flag.lstrip("-") for flag in flags)])
    if not folder.exists():
        print(f"Making {folder}", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        quietly(*FUSER, "fuse", export_folder(name), "-o", folder, *flags, *["--no-verify"] * (not verifies))
    return folder


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float  # user and system, on all threads
    peak_mb: float


def usage_of(*words: object, folder: Path | None = None) -> Usage:
    """Run a program, in `folder` if one is given. A child starts with its parent's peak memory, so stay small."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, words))}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def measured(*words: object) -> tuple[float, float]:
    """The seconds and the peak memory, in MB, of a program."""
    usage = usage_of(*words)
    return usage.seconds, usage.peak_mb


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
