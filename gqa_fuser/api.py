"""The commands, as functions. Each checks its arguments, and then works on a package of one or more graphs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from gqa_fuser import arguments
from gqa_fuser.arguments import PathLike
from gqa_fuser.errors import UsageError
from gqa_fuser.files.locate import is_model_name
from gqa_fuser.files.read import Source
from gqa_fuser.garbage_collection import fewer_collections
from gqa_fuser.options import Options, Progress
from gqa_fuser.package.bench import contenders
from gqa_fuser.package.dims import repair_package
from gqa_fuser.package.fuse import check_options, fuse_package, inspect_package
from gqa_fuser.package.package import open_package
from gqa_fuser.package.precisions import as_published
from gqa_fuser.package.unfuse import unfuse_package
from gqa_fuser.package.verify import ByOutputs, Compare, open_both, verify_packages
from gqa_fuser.pipeline import Result
from gqa_fuser.report import BenchReport, DimsReport, FuseReport, InspectReport, UnfuseReport, VerifyReport
from gqa_fuser.runtime.session import CPU, provider_name
from gqa_fuser.unfusing.graph import UnfuseJob
from gqa_fuser.unfusing.opset import checked_opset
from gqa_fuser.verification import timing
from gqa_fuser.whole_model import LossMeter

__all__ = ["Result", "bench", "dims", "fuse", "inspect", "unfuse", "verify"]


@fewer_collections()
def inspect(
    model: Source, options: Options | None = None, *, progress: Progress | None = None, provider: str | None = None
) -> InspectReport:
    """What `fuse` would do, and what the target would get wrong in the model as it is. Writes nothing.

    With `provider`, one step is run there, to see where the nodes are placed. Of a folder, that is the main decoder.
    """
    arguments.require_model("model", model)
    options = arguments.options(options)
    progress = arguments.progress(progress)
    check_options(options)
    provider = arguments.optional(arguments.string, "provider", provider)
    provider = provider_name(provider) if provider else None
    return inspect_package(open_package(model, options.only), options, progress, provider)


@fewer_collections()
def fuse(
    model: Source,
    output: PathLike | None = None,
    options: Options | None = None,
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> Result[FuseReport]:
    """Replace each attention layer with GroupQueryAttention. The argument is left unchanged.

    `output` is written unless no layer was fused, or a node that the target gets wrong would remain. The result then
    holds the model as it was. Of a folder with several graphs, it holds the main decoder. Of all precisions, it
    holds float32, and the report's `files` has the others.
    """
    arguments.require_model("model", model)
    force = arguments.flag("force", force)
    path = arguments.optional(arguments.path, "output", output)
    options = arguments.options(options)
    progress = arguments.progress(progress)
    check_options(options)
    if options.layout and (path is None or is_model_name(path)):
        raise UsageError(f"--layout {options.layout} writes a folder. Give an output that does not end in .onnx.")
    package = as_published(open_package(model, options.only, path), model, path, options)
    return fuse_package(package, path, options, force, progress)


@fewer_collections()
def unfuse(
    model: Source,
    output: PathLike | None = None,
    *,
    opset: int | None = None,
    verify: bool = True,
    force: bool = False,
    progress: Progress | None = None,
    only: Sequence[str] = (),
) -> Result[UnfuseReport]:
    """Replace onnxruntime's fused operators with standard ONNX. The argument is left unchanged.

    `output` is written unless no node was replaced. The result then holds the model as it was.
    """
    arguments.require_model("model", model)
    opset = checked_opset(arguments.optional(arguments.integer, "opset", opset))
    job = UnfuseJob(opset, arguments.flag("verify", verify), arguments.progress(progress))
    force = arguments.flag("force", force)
    path = arguments.optional(arguments.path, "output", output)
    return unfuse_package(open_package(model, arguments.strings("only", only), path), path, job, force)


@fewer_collections()
def dims(
    model: Source,
    output: PathLike | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    force: bool = False,
    roles: Mapping[str, str] | None = None,
    only: Sequence[str] = (),
) -> Result[DimsReport]:
    """Check the declared dimensions. The result holds the repaired model, which is also written to any `output`."""
    arguments.require_model("model", model)
    rename = arguments.string_map("rename", rename)
    force = arguments.flag("force", force)
    roles = arguments.string_map("roles", roles)
    path = arguments.optional(arguments.path, "output", output)
    return repair_package(open_package(model, arguments.strings("only", only), path), path, rename, roles, force)


@fewer_collections()
def verify(
    original: Source,
    fused: Source,
    *,
    provider: str = "cpu",
    progress: Progress | None = None,
    only: Sequence[str] = (),
    lossy: bool = False,
    prompts: PathLike | None = None,
    max_divergence: float | None = None,
) -> VerifyReport:
    """Compare the outputs of unpadded tokens. The original runs on the CPU provider, and `fused` on `provider`.

    With `lossy`, measure how far their next-token distributions are apart instead: on text that the original samples,
    or on each line of the file `prompts`. Of a folder's graphs, the report has the largest loss.
    """
    arguments.require_model("original", original)
    arguments.require_model("fused", fused)
    provider = provider_name(arguments.string("provider", provider))
    progress = arguments.progress(progress)
    lossy = arguments.flag("lossy", lossy)
    text = arguments.optional(arguments.path, "prompts", prompts)
    max_divergence = arguments.optional(arguments.number, "max_divergence", max_divergence)
    _require_lossy_arguments(lossy, provider, text is not None, max_divergence)
    compare: Compare = LossMeter(text, max_divergence) if lossy else ByOutputs(provider, progress)
    before, after = open_both(original, fused, arguments.strings("only", only))
    return verify_packages(before, after, provider, compare)


def _require_lossy_arguments(lossy: bool, provider: str, has_prompts: bool, max_divergence: float | None) -> None:
    if not lossy and (has_prompts or max_divergence is not None):
        raise UsageError("--prompts and --max-divergence need --lossy.")
    if lossy and provider != CPU:
        raise UsageError("--lossy runs both models on the CPU. Leave --provider out.")
    if max_divergence is not None and not 0 < max_divergence < math.inf:
        raise UsageError("--max-divergence must be a positive number.")


def bench(
    models: Sequence[Source],
    *,
    contexts: Sequence[int] = timing.CONTEXTS,
    prompts: Sequence[int] = timing.PROMPTS,
    rounds: int = 9,
    provider: str = "cpu",
    threads: int = 0,
    progress: Progress | None = None,
    only: Sequence[str] = (),
    batch: int | Sequence[int] = (),
    pad: timing.Side = "right",
    tokens: int = timing.TOKENS,
) -> BenchReport:
    """Time one decode step after each of `contexts` tokens, and each of `prompts`, with a batch of 1.

    `batch` adds one batch of prompts, padded on the side `pad`: their lengths, or the number of rows. A folder
    whose decoder works with other graphs, such as an encoder, also generates `tokens` tokens through all of them.
    """
    job = timing.BenchJob(
        contexts if contexts is timing.CONTEXTS else arguments.integers("contexts", contexts),
        prompts if prompts is timing.PROMPTS else arguments.integers("prompts", prompts),
        arguments.integers("batch", batch) if isinstance(batch, Iterable) else arguments.integer("batch", batch),
        cast(timing.Side, arguments.string("pad", pad)),
        arguments.integer("rounds", rounds),
        arguments.string("provider", provider),
        arguments.integer("threads", threads),
        arguments.integer("tokens", tokens),
    )
    only = arguments.strings("only", only)
    progress = arguments.progress(progress)
    graphs: list[timing.Contender] = []
    for model in arguments.items("models", models):
        arguments.require_model("Each of models", model)
        graphs += contenders(open_package(model, only))
    return timing.bench(graphs, job, progress)
