"""The commands: parse, call the API, print."""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gqa_fuser
from gqa_fuser import GqaFuserError, Options, Progress, UsageError
from gqa_fuser.cli import plot, text
from gqa_fuser.options import FolderLayout, Padding
from gqa_fuser.report import SCHEMA_VERSION

app = typer.Typer(
    help="Replace the attention of an exported ONNX decoder with GroupQueryAttention, exactly.\n\n"
    "Example: gqa-fuser fuse export/ -o fused/\n\n"
    "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 finished with findings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


Model = Annotated[Path, Argument(help="An .onnx file, or an export folder.", readable=False)]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]
Force = Annotated[bool, Option("--force", help="Replace an existing output.")]
Provider = Annotated[str, Option(metavar="NAME", help="An installed execution provider, such as cpu, cuda or webgpu.")]
TargetName = Annotated[str, Option("--target", metavar="NAME", help="The provider to write for: see `targets`.")]
OrtVersion = Annotated[str | None, Option(metavar="X.Y", help="The onnxruntime release that will run the model.")]
PaddingOption = Annotated[Padding | None, Option(help="any: exact for every mask. right: raises on other masks.")]
Packed = Annotated[bool | None, Option("--packed-qkv/--no-packed-qkv", help="One projection for Q, K and V.")]
DoRotary = Annotated[bool | None, Option("--do-rotary/--no-do-rotary", help="Rotary inside the node.")]
MaxPositions = Annotated[int | None, Option(metavar="N", help="Rows of the rotary table.")]
_OUTPUT_HELP = "A file if it ends in .onnx. Otherwise a folder, which also gets the config and tokenizer files."


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gqa-fuser {gqa_fuser.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    context.obj = debug


@app.command()
def fuse(
    context: typer.Context,
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP, readable=False)],
    target: TargetName = "cpu",
    ort_version: OrtVersion = None,
    padding: PaddingOption = None,
    packed_qkv: Packed = None,
    do_rotary: DoRotary = None,
    max_positions: MaxPositions = None,
    layout: Annotated[FolderLayout | None, Option(help="Write the folder that this consumer loads.")] = None,
    last_token_logits: Annotated[bool, Option("--last-token-logits", help="Logits for the last token only.")] = False,
    guard: Annotated[bool, Option(help="Raise on inputs that the form would get wrong.")] = True,
    verify: Annotated[bool, Option(help="Run each rewritten layer against the original.")] = True,
    bos_token_id: Annotated[int | None, Option(metavar="ID", help="For --layout genai.")] = None,
    eos_token_id: Annotated[list[int] | None, Option(metavar="ID", help="For --layout genai. Repeatable.")] = None,
    pad_token_id: Annotated[int | None, Option(metavar="ID", help="For --layout genai.")] = None,
    force: Force = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Fuse a model's attention, verify it, and write it.

    Example: gqa-fuser fuse export/ -o fused/ --target webgpu
    """
    options = Options(
        target=target,
        ort_version=ort_version,
        padding=padding,
        packed_qkv=packed_qkv,
        do_rotary=do_rotary,
        max_positions=max_positions,
        layout=layout,
        last_token_logits=last_token_logits,
        guard=guard,
        verify=verify,
        bos_token_id=bos_token_id,
        eos_token_id=tuple(eos_token_id or ()),
        pad_token_id=pad_token_id,
    )
    with _running(context, as_json, debug) as progress:
        report = gqa_fuser.fuse(model, output, options, force=force, progress=progress).report
    _finish(report, text.fuse_lines, as_json, 0 if report.ok else 3)


@app.command()
def inspect(
    context: typer.Context,
    model: Model,
    target: TargetName = "cpu",
    ort_version: OrtVersion = None,
    padding: PaddingOption = None,
    packed_qkv: Packed = None,
    do_rotary: DoRotary = None,
    max_positions: MaxPositions = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show what each layer computes and what fuse would do with it.

    Example: gqa-fuser inspect model.onnx --target webgpu
    """
    options = Options(
        target=target,
        ort_version=ort_version,
        padding=padding,
        packed_qkv=packed_qkv,
        do_rotary=do_rotary,
        max_positions=max_positions,
    )
    with _running(context, as_json, debug) as progress:
        report = gqa_fuser.inspect(model, options, progress=progress)
    _finish(report, text.inspect_lines, as_json, 0 if report.ok else 3)


@app.command()
def verify(
    context: typer.Context,
    original: Model,
    fused: Model,
    provider: Provider = "cpu",
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compare two models' logits, end to end.

    Example: gqa-fuser verify export/ fused/ --provider webgpu
    """
    with _running(context, as_json, debug) as progress:
        report = gqa_fuser.verify(original, fused, provider=provider, progress=progress)
    _finish(report, text.verify_lines, as_json, 0 if report.ok else 1)


@app.command()
def dims(
    context: typer.Context,
    model: Model,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP, readable=False)] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a dimension. Repeatable.")] = None,
    force: Force = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check the declared dimensions. With -o, repair them.

    Example: gqa-fuser dims model.onnx -o repaired.onnx --rename batch_size=batch
    """
    with _running(context, as_json, debug):
        pairs = [text.rpartition("=")[::2] for text in rename or ()]
        if not all(old and new for old, new in pairs) or len(dict(pairs)) < len(set(pairs)):
            raise UsageError("Write each rename as --rename OLD=NEW, with one NEW for each OLD.")
        if pairs and output is None:
            raise UsageError("--rename changes the model, so it needs -o OUT.")
        report = gqa_fuser.dims(model, output, rename=dict(pairs), force=force).report
    _finish(report, text.dims_lines, as_json, 0 if report.ok or output else 3)


@app.command()
def bench(
    context: typer.Context,
    models: Annotated[list[Path], Argument(help="Files or folders. Speed-ups are over the first.", readable=False)],
    contexts: Annotated[
        list[int] | None,
        Option(
            "--context", metavar="N", help="Cached tokens at a decode step. Repeatable; 128, 512 and 2048 by default."
        ),
    ] = None,
    prompts: Annotated[
        list[int] | None, Option("--prompt", metavar="N", help="Prompt length. Repeatable; 128 by default.")
    ] = None,
    rounds: Annotated[int, Option(metavar="N", help="Timed runs of each.")] = 9,
    provider: Provider = "cpu",
    threads: Annotated[int, Option(metavar="N", help="Threads of each session; 0 leaves it to onnxruntime.")] = 0,
    plot_file: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Draw ms per token against context.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Time prompt and decode steps of models side by side.

    Example: gqa-fuser bench export/ fused/ --context 128 --context 4096
    """
    lengths: dict[str, Any] = {name: given for name, given in (("contexts", contexts), ("prompts", prompts)) if given}
    with _running(context, as_json, debug) as progress:
        if plot_file:
            plot.check(plot_file, force)
        report = gqa_fuser.bench(
            models, rounds=rounds, provider=provider, threads=threads, progress=progress, **lengths
        )
        if plot_file:
            plot.draw(report, plot_file)
    _finish(report, text.bench_lines, as_json, 0)


@app.command()
def targets(as_json: Json = False) -> None:
    """Show what each execution provider's kernel computes.

    Example: gqa-fuser targets --json
    """
    _finish(gqa_fuser.targets(), text.targets_lines, as_json, 0)


def _finish(report: Any, lines: Callable[[Any], Iterable[str]], as_json: bool, code: int) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else "\n".join(lines(report)))
    raise typer.Exit(code)


@contextmanager
def _running(context: typer.Context, as_json: bool, debug: bool) -> Iterator[Progress | None]:
    """Draw progress on a terminal, and turn any failure into one message and an exit code."""
    try:
        with _progress_bar() as progress:
            yield progress
    except (Exception, KeyboardInterrupt) as error:
        if debug or context.obj:
            raise
        code = 2 if isinstance(error, UsageError) else 130 if isinstance(error, KeyboardInterrupt) else 1
        message = text.printable(_explain(error))
        if as_json:
            failure = {"type": type(error).__name__, "message": message}
            print(
                json.dumps(
                    {"schema_version": SCHEMA_VERSION, "command": context.info_name, "ok": False, "error": failure}
                )
            )
        print(f"Error: {message}", file=sys.stderr)
        raise typer.Exit(code) from None


def _explain(error: BaseException) -> str:
    if isinstance(error, GqaFuserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use a machine with more."
    return f"Unexpected {type(error).__name__}: {error}. This is a fault in gqa-fuser; --debug shows where."


@contextmanager
def _progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that staged files are removed
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="gqa-fuser")
