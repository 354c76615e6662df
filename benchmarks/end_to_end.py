"""Whole requests, as users make them, on the CPU: gqa-fuser beside the export and the best peer.

The peer in onnxruntime-genai is its model builder. Elsewhere it is onnxruntime's optimizer and, in 8 bits, its
`quantize_dynamic`. Needs optimum, onnxruntime-genai and the extra `quantize` in this environment.
"""

from __future__ import annotations

import argparse
import json
import logging
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import end_to_end_callers as callers
from common import STORE, export_folder, fused, print_table
from end_to_end_callers import Request
from turns import add_timing_options, in_turns, milliseconds

LAST = "--last-token-logits"
GENAI = (LAST, "--layout", "genai")
W8A8 = ("--precision", "w8a8")
NEWEST = ("--ort-version", "1.32")
CHAT = (Request("32 + 32 tokens", (32,), 32), Request("1,024 + 32", (1024,), 32))
# Each model's requests, its callers beside genai, the optimizer's name for it, and the exact options that suit it.
MODELS = {
    "smollm2": (CHAT, (callers.optimum, callers.sessions), "gpt2", (LAST,)),
    "smollm2-360m": (CHAT, (callers.sessions,), "gpt2", (LAST,)),
    "whisper-tiny": (
        (Request("30 s + 8 tokens", (), 8), Request("30 s + 96", (), 96)),
        (callers.optimum, callers.sessions),
        "bart",
        NEWEST,
    ),
    "t5-small": (
        (Request("16 + 16 tokens", (16,), 16), Request("512 + 96", (512,), 96)),
        (callers.optimum, callers.sessions),
        "t5",
        (),
    ),
    "minilm": (
        (Request("16 tokens", (16,)), Request("8 rows of 12 to 256", (256, 20, 128, 40, 200, 12, 60, 160))),
        (callers.sessions,),
        "bert",
        ("--skip-padding",),
    ),
}
PEER_TOOLS = OPTIMIZED, DYNAMIC = ("optimized", "dynamic")
IN_GENAI = ("smollm2", "smollm2-360m")
WITHOUT_A_DEFAULT = ("minilm",)  # an encoder's layers are left, and nothing is written


def peer_folder(name: str, tool: str, write: Callable[[Path, Path], None]) -> Path:
    """The export with each graph as a tool writes it. Neither tool looks into the branches of a merged decoder."""
    export, folder = export_folder(name), STORE.absolute() / f"{name}-{tool}"
    if not folder.exists():
        print(f"Making {folder}", file=sys.stderr)
        partial_folder = folder.with_name(f"{folder.name}.partial")
        shutil.copytree(export, partial_folder, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
        for source in (path for path in export.glob("*.onnx") if "merged" not in path.name):
            write(source, partial_folder / source.name)
        partial_folder.rename(folder)
    return folder


def optimize(kind: str, source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    config = json.loads(source.with_name("config.json").read_text())
    heads = next(
        config[key] for key in ("num_attention_heads", "num_heads", "decoder_attention_heads") if key in config
    )
    width = config.get("hidden_size") or config["d_model"]
    optimize_model(str(source), kind, heads, width, opt_level=1).save_model_to_file(str(path))


def quantize(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gather"])  # its Conv would be slower than float


def timed(
    caller: Callable[[Path, int], callers.Call],
    folders: Sequence[Path | None],
    requests: Sequence[Request],
    asked: argparse.Namespace,
) -> Iterator[tuple[Request, list[float | None]]]:
    """The milliseconds of each folder, for each request. None for a peer's that does not run."""
    if asked.prepare:
        return
    calls = {}
    for folder in filter(None, dict.fromkeys(folders)):
        try:
            call = caller(folder, asked.threads)
            call(replace(requests[0], tokens=2 * bool(requests[0].tokens)))  # to warm up
            calls[folder] = call
        except Exception as error:  # onnxruntime's errors have no common class
            if not folder.name.endswith(PEER_TOOLS):
                raise
            print(f"{folder.name} does not run: {error}"[:300], file=sys.stderr)
    for request in requests:
        times = in_turns({key: partial(call, request) for key, call in calls.items()}, asked.threads, asked.seconds)
        yield request, [times.get(folder) for folder in folders]


def ratio(baseline: float | None, own: float | None) -> str:
    return f"{baseline / own:.2f}x" if baseline and own else "-"


def genai_rows(name: str, asked: argparse.Namespace) -> Iterator[list[str]]:
    builder = name.replace("smollm2", "builder")
    folders = [
        export_folder(builder),
        fused(name, *GENAI),
        export_folder(f"{builder}-int4"),
        fused(name, "--layout", "genai", "--precision", "int4", "--no-calibrate", LAST),  # calibration changes no time
        fused(name, *W8A8, *GENAI),
    ]
    for request, (peer, exact, peer_int4, int4, w8a8) in timed(callers.genai, folders, CHAT, asked):
        floats, integers = [milliseconds(peer), ratio(peer, exact)], [milliseconds(peer_int4), ratio(peer_int4, int4)]
        yield [name, request.title, *floats, *integers, ratio(min(peer, peer_int4), w8a8)]


def other_rows(name: str, asked: argparse.Namespace) -> Iterator[list[str]]:
    requests, own_callers, kind, options = MODELS[name]
    folders = [
        export_folder(name),
        peer_folder(name, OPTIMIZED, partial(optimize, kind)),
        None if name in WITHOUT_A_DEFAULT else fused(name),
        fused(name, *options),
        peer_folder(name, DYNAMIC, quantize),
        fused(name, *W8A8, *options),
    ]
    for caller in own_callers:
        for request, (export, *others) in timed(caller, folders, requests, asked):
            yield [
                name,
                caller.__name__,
                request.title,
                milliseconds(export),
                *(ratio(export, each) for each in others),
            ]


def print_rows(header: Sequence[str], rows: Iterator[list[str]]) -> None:
    listed = []
    for row in rows:
        print(*row, sep=" | ", file=sys.stderr, flush=True)
        listed.append(row)
    if listed:
        print_table(header, listed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tables", nargs="+", choices=("genai", "others"), default=["genai", "others"])
    add_timing_options(parser, seconds=3)
    asked = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if "genai" in asked.tables:
        header = ["Model", "Request", "Builder", "Fused", "Builder, int4", "`int4`", "`w8a8`"]
        print_rows(header, (row for name in asked.models if name in IN_GENAI for row in genai_rows(name, asked)))
    if "others" in asked.tables:
        header = ["Model", "Caller", "Request", "Export", "Optimizer", "Default", "With options"]
        header += ["`quantize_dynamic`", "`w8a8`"]
        print_rows(header, (row for name in asked.models for row in other_rows(name, asked)))


if __name__ == "__main__":
    main()
