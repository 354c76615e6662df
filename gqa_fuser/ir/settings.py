"""Options, checked against the target and with its defaults filled in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from gqa_fuser.callers import Caller
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.ir.decoder import CannotCapture
from gqa_fuser.ir.precision import half_type
from gqa_fuser.options import FolderLayout, Options, Padding
from gqa_fuser.runtime.kernel import Kernel, kernel_for
from gqa_fuser.runtime.releases import OLDEST, enforceable, show
from gqa_fuser.runtime.targets import TRT_RTX, Feature

DEFAULT_POSITIONS = 32768
_ROTARY_INSIDE = (Feature.DO_ROTARY, Feature.DO_ROTARY_PADDED)


@dataclass(frozen=True)
class Settings:
    kernel: Kernel
    caller: Caller
    padding: Padding
    packed_qkv: bool
    do_rotary: bool
    guard: bool
    max_positions: int | None  # as asked for
    spare_positions: int  # rows to add to a bound that was not asked for
    pad_values: bool | None  # None is where it is faster
    window_cache: bool | None  # None keeps each cache as it is
    reads_padding: bool  # a later pass or a consumer takes a 0 in the mask for padding
    graph_capture: bool
    asks_do_rotary: bool
    half_type: int | None  # that a later pass turns float32 into

    def has(self, feature: Feature) -> bool:
        """For what only a release that is named may be relied on to have."""
        return self.kernel.version is not None and self.kernel.at(enforceable(self.kernel.version)).can(feature)


def resolve(options: Options, caller: Caller) -> Settings:
    _require_values(options)
    kernel = _kernel(options, caller)
    _require_padding(options, kernel)
    _require_features(options, kernel)
    padding = options.padding or _default_padding(options, kernel)
    rotates_by_default = _rotates_by_default(kernel, padding, bool(options.graph_capture))
    return Settings(
        kernel=kernel,
        caller=caller,
        padding=padding,
        packed_qkv=kernel.target.packed_qkv if options.packed_qkv is None else options.packed_qkv,
        do_rotary=rotates_by_default if options.do_rotary is None else options.do_rotary,
        guard=options.guard and not _rules_out_guards(options, kernel),
        max_positions=options.max_positions,
        spare_positions=1 if options.layout == "transformers.js" else 0,  # it numbers some families' tokens from 1
        pad_values=options.pad_values,
        window_cache=options.window_cache,
        reads_padding=options.last_token_logits or options.skip_padding or caller.reads_padding,
        graph_capture=bool(options.graph_capture),
        asks_do_rotary=bool(options.do_rotary),
        half_type=half_type(options),
    )


def _rules_out_guards(options: Options, kernel: Kernel) -> bool:
    """A guard sets a shape from the mask's values. Capture cannot replay that, and TensorRT-RTX is not known to."""
    return bool(options.graph_capture) or (options.layout == "genai" and kernel.target is TRT_RTX)


def _require_values(options: Options) -> None:
    for name, value, allowed in (("padding", options.padding, Padding), ("layout", options.layout, FolderLayout)):
        if value is not None and value not in get_args(allowed):
            *others, last = get_args(allowed)
            raise UsageError(f"--{name} is {', '.join(others)} or {last}, not '{value}'.")
    if options.max_positions is not None and not 0 < options.max_positions <= MAX_POSITIONS:
        raise UsageError(f"--max-positions must be from 1 to {MAX_POSITIONS:,}.")


def _kernel(options: Options, caller: Caller) -> Kernel:
    kernel = kernel_for(options, caller)
    if kernel.version and kernel.version < OLDEST:
        raise UsageError(f"No form was tested before onnxruntime {show(OLDEST)}. Use that release or a later one.")
    if not kernel.can(Feature.OPERATOR):
        raise UsageError(
            f"No form of GroupQueryAttention is right on {kernel.target.name} in onnxruntime {options.ort_version}. "
            f"Use {show(kernel.since(Feature.OPERATOR))} or later, or leave the model unfused."
        )
    return kernel


def _require_padding(options: Options, kernel: Kernel) -> None:
    if options.graph_capture and options.padding not in (None, "right"):
        raise CannotCapture(f"--padding {options.padding} takes sizes from the mask. Use --padding right")
    if options.padding != "any":
        return
    if not kernel.can(Feature.ATTENTION_BIAS):
        raise UsageError(
            f"--padding any needs a bias, and {kernel.why_not(Feature.ATTENTION_BIAS)}. Use --padding right or "
            "--padding compact, which need none."
        )
    if options.do_rotary:
        raise UsageError(
            "--do-rotary cannot be exact with --padding any: the kernel numbers the tokens itself. "
            "Use --padding any --no-do-rotary, or --padding compact --do-rotary."
        )


def _require_features(options: Options, kernel: Kernel) -> None:
    for feature in _ROTARY_INSIDE:
        if options.do_rotary and not kernel.can(feature):
            raise UsageError(f"--do-rotary cannot be exact: {kernel.why_not(feature)}. Use --no-do-rotary.")
    if options.packed_qkv and not kernel.can(Feature.PACKED_QKV):
        raise UsageError(f"--packed-qkv cannot be used: {kernel.why_not(Feature.PACKED_QKV)}. Use --no-packed-qkv.")
    if options.graph_capture and not kernel.can(Feature.GRAPH_CAPTURE):
        raise CannotCapture(f"{kernel.why_not(Feature.GRAPH_CAPTURE)}. Choose another --target")
    if options.graph_capture and options.layout == "transformers.js":
        raise CannotCapture("it needs buffers of a fixed size, and transformers.js has none")
    if options.window_cache and not kernel.can(Feature.WINDOW_CACHE):
        raise UsageError(f"--window-cache cannot be used: {kernel.why_not(Feature.WINDOW_CACHE)}. Leave it out.")
    if options.window_cache and options.layout == "transformers.js":
        raise UsageError("--window-cache needs buffers of a fixed size, and transformers.js has none. Leave it out.")


def _default_padding(options: Options, kernel: Kernel) -> Padding:
    if options.layout == "genai" or options.graph_capture:
        return "right"
    if options.do_rotary or options.skip_padding or not kernel.can(Feature.ATTENTION_BIAS):
        return "compact"
    return kernel.target.padding


def _rotates_by_default(kernel: Kernel, padding: Padding, graph_capture: bool) -> bool:
    # Unless a release is named, leave out what would only narrow the range of releases that run the model.
    needed = Feature.GRAPH_CAPTURE if graph_capture else Feature.OPERATOR
    oldest = kernel.at(enforceable(kernel.version or kernel.since(needed)))
    return kernel.target.do_rotary and padding != "any" and oldest.can(*_ROTARY_INSIDE)
