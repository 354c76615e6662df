"""Each dtype of `--precision all` in Chromium, beside the export as onnxruntime's own tools quantize it.

transformers.js runs both with its default settings: wasm, on one thread. The two take turns, and each time is the
best of its rounds. Needs Chromium, flite, the extra `quantize`, and GQA_FUSER_TRANSFORMERS_JS as .ci/consumers.sh
sets it.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import onnx
from common import STORE, export_folder, fused, print_table
from support.browser import WebError
from support.picture import save_picture
from support.speech import spoken
from support.web_page import Page

SUFFIXES = {"fp32": "", "fp16": "_fp16", "q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16"}
UNUSED = ("decoder_model", "decoder_with_past_model")  # transformers.js loads the merged decoder
SENTENCE = "The weather is very nice today."  # in the synthesizer's voice, many others are a toss-up for whisper-tiny
TOKENS = 8


@dataclass(frozen=True)
class Job:
    task: str  # of tests/support/web/tasks.mjs
    given: Callable[[Page, Path], object]  # from the page and a folder for files
    generates: bool = True


def picture(page: Page, folder: Path) -> object:
    path = page.address(folder) + save_picture(folder / "picture.png").name
    return {"path": path, "question": "What shapes are in this image?", "settings": {"do_image_splitting": False}}


JOBS = {
    "smollm2": Job("chat", lambda *_: "What is the capital of France?"),
    "whisper-tiny": Job("speech", lambda *_: spoken(SENTENCE).tolist()),
    "t5-small": Job("translation", lambda *_: f"translate English to German: {SENTENCE}"),
    "minilm": Job("embedding", lambda *_: [SENTENCE] * 8, generates=False),
    "smolvlm": Job("image", picture),
}


def write_with_onnxruntime(source: Path, dtype: str, path: Path) -> None:
    """With the settings of transformers.js's own conversion script."""
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    logging.disable(logging.WARNING)
    if dtype == "fp32":
        shutil.copy(source, path)
        return
    model = onnx.load(source)
    if dtype == "q8":
        has_filters = any(node.op_type == "Conv" for node in model.graph.node)  # ConvInteger takes no signed weights
        kind = QuantType.QUInt8 if has_filters else QuantType.QInt8
        quantize_dynamic(model, path, weight_type=kind, extra_options={"EnableSubgraph": True})
        return
    if dtype.startswith("q4"):
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
        quantizer.process()
        model = quantizer.model.model
    if dtype.endswith("16"):
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
        OnnxModel(model).topological_sort()
    onnx.save(model, path)


def reference(name: str, ours: Path, dtypes: list[str]) -> Path:
    """The folder from onnxruntime's tools. It is kept, and takes its configs from ours."""
    folder = STORE.absolute() / f"{name}-onnxruntime"
    shutil.copytree(ours, folder, ignore=shutil.ignore_patterns("onnx"), dirs_exist_ok=True)
    shutil.copy(export_folder(name) / "config.json", folder)
    (folder / "onnx").mkdir(exist_ok=True)
    for source in (path for path in export_folder(name).rglob("*.onnx") if path.stem not in UNUSED):
        for dtype in dtypes:
            path = folder / f"onnx/{source.stem}{SUFFIXES[dtype]}.onnx"
            if not path.exists():
                print(f"Making {path}", file=sys.stderr)
                write_with_onnxruntime(source, dtype, partial := folder / "partial.onnx")
                partial.rename(path)
    return folder


@dataclass
class Timed:
    megabytes: float = 0
    first_ms: float = float("inf")  # up to the first token, or the embedding
    token_ms: float = float("inf")  # for each later one
    answer: object = None

    def add(self, page: Page) -> None:
        self.first_ms = min(self.first_ms, page.ms, *page.token_ms)
        steps = [later - earlier for earlier, later in itertools.pairwise(page.token_ms)]
        self.token_ms = min(self.token_ms, statistics.median(steps or [self.token_ms]))


def timed(
    page: Page, job: Job, given: object, folders: list[Path], dtype: str, asked: argparse.Namespace
) -> list[Timed]:
    results = []
    models = []
    with ExitStack() as stack:
        for folder in folders:
            models.append(stack.enter_context(page.load(folder, job.task, dtype=dtype)))
            files = [path for name in page.opened for path in folder.glob(f"onnx/{name}*")]
            results.append(Timed(sum(path.stat().st_size for path in files) / 1e6))
        end = time.monotonic() + asked.seconds
        for _ in itertools.takewhile(lambda done: done < asked.rounds or time.monotonic() < end, itertools.count()):
            for model, result in zip(models, results, strict=True):
                result.answer = model(given, {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS})
                result.add(page)
    page.reload()
    return results


def row(name: str, dtype: str, results: list[Timed]) -> list[object]:
    """Each cell has our figure, and then that of onnxruntime's tools if their file runs."""
    sizes = " / ".join(f"{each.megabytes:.0f}" for each in results)
    firsts = " / ".join(f"{each.first_ms:,.0f}" for each in results)
    tokens = " / ".join(f"{each.token_ms:,.1f}" for each in results) if JOBS[name].generates else "-"
    return [name, dtype, sizes, firsts, tokens, repr(results[0].answer) if JOBS[name].generates else "-"]


def published(name: str) -> Path:
    return fused(name, "--layout", "transformers.js", "--precision", "all", verifies=True)


def rows_of(name: str, asked: argparse.Namespace) -> list[list[object]]:
    job = JOBS[name]
    ours = published(name)
    theirs = reference(name, ours, asked.dtypes)
    if asked.prepare:
        return []
    rows = []
    with tempfile.TemporaryDirectory() as scratch, Page() as page:
        given = job.given(page, Path(scratch))
        for dtype in asked.dtypes:
            try:
                results = timed(page, job, given, [ours, theirs], dtype, asked)
            except WebError as error:  # if the fault is ours, it is raised again
                results = timed(page, job, given, [ours], dtype, asked)
                print(f"The {dtype} file from onnxruntime's tools does not run: {error}"[:300], file=sys.stderr)
            rows.append(row(name, dtype, results))
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=["smollm2", "whisper-tiny", "minilm"])
    parser.add_argument("--dtypes", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--rounds", type=int, default=2)
    # Chromium optimizes the runtime's code while it runs, so the first seconds are slow.
    parser.add_argument("--seconds", type=float, default=6, help="of rounds for each dtype, if those take less")
    parser.add_argument("--prepare", action="store_true", help="make the models, and time nothing")
    asked = parser.parse_args()
    rows = [each for name in asked.models for each in rows_of(name, asked)]
    if not rows:
        return
    print("Each pair is gqa-fuser / onnxruntime's tools.\n")
    print_table(["Model", "dtype", "MB", "First result, ms", "Later token, ms", "Our answer"], rows)


if __name__ == "__main__":
    main()
