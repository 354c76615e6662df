"""The commands. Each parses its arguments, calls the API and prints the report."""

from __future__ import annotations

import atexit
import gc
import shlex
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gqa_fuser
from gqa_fuser import FuseReport, GqaFuserError, Options, Progress, UsageError, text
from gqa_fuser.cli import plot
from gqa_fuser.cli.flags import GroupedHelp, options_from, pairs, with_option_flags
from gqa_fuser.cli.running import Commands, Exit, finish, running
from gqa_fuser.options import Group
from gqa_fuser.text.formatting import printable
from gqa_fuser.text.model_files import LOSSY_PASSES, output_of

_BENCH_ROUNDS = 5
_RAGGED_ROWS = 8

app = typer.Typer(
    cls=Commands,
    help="Replace the attention of an exported ONNX model with GroupQueryAttention, exactly.\n\n"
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
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error, and save the subgraph that failed.")]
Force = Annotated[bool, Option("--force", help="Replace an existing output.", rich_help_panel=Group.EVERYDAY)]
Provider = Annotated[str, Option(metavar="NAME", help="An installed execution provider, such as cpu, cuda or webgpu.")]
Only = Annotated[
    list[str] | None, Option("--only", metavar="GLOB", help="In a folder, work on these graphs. Repeatable.")
]
_VERBOSE_HELP = "Print the whole report, and trace on stderr what is tried on each layer."
Verbose = Annotated[bool, Option("--verbose", "-v", help=_VERBOSE_HELP, rich_help_panel=Group.EVERYDAY)]
_BENCH_HELP = "End by timing the input beside the output."
_OUTPUT_HELP = "A file if it ends in .onnx. Otherwise a folder, which also gets the config and tokenizer files."
Output = Annotated[
    Path, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP, readable=False, rich_help_panel=Group.EVERYDAY)
]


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


@app.command(cls=GroupedHelp)
@with_option_flags()
def fuse(
    context: typer.Context,
    model: Model,
    output: Output,
    *,
    timed: Annotated[bool, Option("--bench", help=_BENCH_HELP, rich_help_panel=Group.SPEED)] = False,
    force: Force = False,
    as_json: Json = False,
    verbose: Verbose = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Fuse a model's attention, verify it, and write it.

    Example: gqa-fuser fuse export/ -o fused/ --target webgpu
    """
    with running(context, as_json, debug, verbose) as progress:
        options = options_from(given)
        report = gqa_fuser.fuse(model, output, options, force=force, progress=progress).report
        if timed:
            report = _with_bench(report, model, options, progress)
    details = [*text.fuse_details(report), *_next_step(report, model)] if verbose else None
    finish(report, as_json, Exit.DONE if report.ok else Exit.FINDINGS, details)


def _with_bench(report: FuseReport, source: Path, options: Options, progress: Progress | None) -> FuseReport:
    """Time the input and the output on the target's provider. The output is written, so a failure only warns."""
    written = output_of(report)
    if written is None:
        return report
    try:
        timed = gqa_fuser.bench(
            [source, written],
            rounds=_BENCH_ROUNDS,
            provider=_provider(report) or "cpu",
            progress=progress,
            only=options.only if report.folder else (),
            batch=_RAGGED_ROWS if options.skip_padding else (),
        )
    except GqaFuserError as error:
        return replace(report, warnings=(*report.warnings, f"Nothing was timed. {error}"))
    return replace(report, bench=timed)


def _provider(report: FuseReport) -> str | None:
    return next(target.provider for target in gqa_fuser.targets().targets if target.name == report.target)


def _next_step(report: FuseReport, source: Path) -> Iterator[str]:
    """The command that times the output or, for another provider than the CPU's, checks it there."""
    written = output_of(report)
    if not written or report.bench:
        return
    provider = _provider(report)
    if report.target == "cpu" or provider is None:
        purpose = "see what it gained"
        words = ["bench", str(source), written]
    else:
        purpose = f"check it on a machine with {provider}"
        is_lossy = any(step.name in LOSSY_PASSES for step in report.passes)
        pair = [written if is_lossy else str(source), written]
        if any(step.name == "speech" for step in report.passes):  # no graph of the export has the decoder's inputs
            pair = [str(report.output)] * 2
        words = ["verify", *pair, "--provider", provider]
    yield f"Next, {purpose}: {printable(shlex.join(['gqa-fuser', *words]))}"


@app.command(cls=GroupedHelp)
@with_option_flags(inspects=True)
def inspect(
    context: typer.Context,
    model: Model,
    *,
    provider: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Run one step on this provider, and show where the nodes are placed.",
            rich_help_panel=Group.SPEED,
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    debug: Debug = False,
    **given: Any,
) -> None:
    """Show what each input and each layer is, and what fuse would do with it.

    Example: gqa-fuser inspect model.onnx --target webgpu
    """
    with running(context, as_json, debug, verbose) as progress:
        report = gqa_fuser.inspect(model, options_from(given), progress=progress, provider=provider)
    details = text.inspect_details(report) if verbose else None
    finish(report, as_json, Exit.DONE if report.ok else Exit.FINDINGS, details)


@app.command()
def verify(
    context: typer.Context,
    original: Model,
    fused: Model,
    provider: Provider = "cpu",
    lossy: Annotated[
        bool, Option("--lossy", help="Measure the divergence, for a quantized or converted model.")
    ] = False,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="With --lossy, measure on each line of this text.", readable=False)
    ] = None,
    max_divergence: Annotated[float | None, Option(metavar="X", help="With --lossy, fail above this.")] = None,
    only: Only = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compare two models' outputs, end to end.

    Example: gqa-fuser verify export/ fused/ --provider webgpu
    """
    with running(context, as_json, debug) as progress:
        report = gqa_fuser.verify(
            original,
            fused,
            provider=provider,
            progress=progress,
            only=only or (),
            lossy=lossy,
            prompts=prompts,
            max_divergence=max_divergence,
        )
    finish(report, as_json, Exit.DONE if report.ok else Exit.FAILED)


@app.command()
def unfuse(
    context: typer.Context,
    model: Model,
    output: Output,
    opset: Annotated[
        int | None, Option(metavar="N", help="Raise the opset. From 23, use Attention and RotaryEmbedding.")
    ] = None,
    verify: Annotated[bool, Option("--verify/--no-verify", help="Run the result against the input.")] = True,
    only: Only = None,
    force: Force = False,
    as_json: Json = False,
    verbose: Verbose = False,
    debug: Debug = False,
) -> None:
    """Turn onnxruntime's fused operators back into standard ONNX.

    Example: gqa-fuser unfuse published/ -o standard/ --opset 23
    """
    with running(context, as_json, debug, verbose) as progress:
        report = gqa_fuser.unfuse(
            model, output, opset=opset, verify=verify, force=force, progress=progress, only=only or ()
        ).report
    details = text.unfuse_details(report) if verbose else None
    finish(report, as_json, Exit.DONE if report.ok else Exit.FINDINGS, details)


@app.command()
def dims(
    context: typer.Context,
    model: Model,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP, readable=False)] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a dimension. Repeatable.")] = None,
    role: Annotated[
        list[str] | None, Option(metavar="INPUT=ROLE", help="State what an input is for. Repeatable.")
    ] = None,
    only: Only = None,
    force: Force = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check the declared dimensions. With -o, repair them.

    Example: gqa-fuser dims model.onnx -o repaired.onnx --rename batch_size=batch
    """
    with running(context, as_json, debug):
        renames = pairs(rename, "--rename OLD=NEW")
        if renames and output is None:
            raise UsageError("--rename changes the model, so it needs -o OUT.")
        roles = pairs(role, "--role INPUT=ROLE")
        report = gqa_fuser.dims(model, output, rename=renames, force=force, roles=roles, only=only or ()).report
    finish(report, as_json, Exit.DONE if report.ok or output else Exit.FINDINGS)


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
    batch: Annotated[
        str | None,
        Option(metavar="ROWS|N,N,...", help="Also time a ragged batch of prompts: its rows, or their lengths."),
    ] = None,
    pad: Annotated[str, Option(metavar="SIDE", help="Where that batch is padded: left or right.")] = "right",
    tokens: Annotated[
        int | None, Option(metavar="N", help="Tokens that a folder's graphs generate together; 32 by default.")
    ] = None,
    rounds: Annotated[int, Option(metavar="N", help="Timed runs of each.")] = 9,
    provider: Provider = "cpu",
    threads: Annotated[int, Option(metavar="N", help="Threads of each session; 0 leaves it to onnxruntime.")] = 0,
    plot_file: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Draw ms per token against context.")
    ] = None,
    only: Only = None,
    force: Force = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Time models side by side: prompts, decode steps, and a folder's graphs together.

    Example: gqa-fuser bench export/ fused/ --context 128 --context 4096
    """
    lengths: dict[str, Any] = {name: given for name, given in (("contexts", contexts), ("prompts", prompts)) if given}
    with running(context, as_json, debug) as progress:
        if batch is not None:
            lengths |= {"batch": _batch(batch), "pad": pad}
        if tokens is not None:
            lengths["tokens"] = tokens
        if plot_file:
            plot.check(plot_file, force)
        report = gqa_fuser.bench(
            models, rounds=rounds, provider=provider, threads=threads, progress=progress, only=only or (), **lengths
        )
        if plot_file:
            plot.draw(report, plot_file)
    finish(report, as_json, Exit.DONE)


def _batch(given: str) -> int | list[int]:
    try:
        numbers = [int(word) for word in given.split(",")]
    except ValueError as error:
        raise UsageError("--batch is a number of rows, or their lengths, as in --batch 512,40,300.") from error
    return numbers if len(numbers) > 1 else numbers[0]


@app.command()
def targets(as_json: Json = False) -> None:
    """Show what each execution provider's kernel computes.

    Example: gqa-fuser targets --json
    """
    finish(gqa_fuser.targets(), as_json, Exit.DONE)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that staged files are removed
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # so that Python does not free a large graph object by object as it exits
    app(prog_name="gqa-fuser")
