"""The options, resolved against the caller, the target and the release, with the one table of their conflicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, get_args

from onnx import TensorProto

from gqa_fuser.callers import SHARED_BUFFER, Caller, NeedsDynamicShapes
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.model import Model
from gqa_fuser.options import FolderLayout, KvCache, Options, Padding, Precision, Progress
from gqa_fuser.report import Form
from gqa_fuser.runtime.kernel import Kernel, kernel_for
from gqa_fuser.runtime.releases import OLDEST, enforceable, show
from gqa_fuser.runtime.session import INSTALLED
from gqa_fuser.runtime.targets import CPU, CUDA, DML, TRT_RTX, WEBGPU, Feature

DEFAULT_POSITIONS = 32768
BITS = {"int4": 4, "int8": 8}
WEIGHT_FEATURES = {4: Feature.WEIGHTS_4_BITS, 8: Feature.WEIGHTS_8_BITS}
CACHE_FEATURES = {4: Feature.QUANTIZED_CACHE_4_BITS, 8: Feature.QUANTIZED_CACHE}
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_MOST_BITS = 10  # 8, and a float32 scale for 16 weights
_HALVES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_ROTARY_INSIDE = (Feature.DO_ROTARY, Feature.DO_ROTARY_PADDED)


class CacheSharing(Enum):
    """Whether another graph gives or takes this one's cache, so that both have to store it alike."""

    ALONE = auto()
    TOGETHER = auto()  # its partners get the same options, so the cache may change its type, and nothing else
    KEEPS_TYPE = auto()  # a partner has a float32 cache


def _quiet(stage: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Settings:
    """Making one raises UsageError if no model could have these options."""

    options: Options
    caller: Caller
    config: Config
    progress: Progress = _quiet
    writes: bool = True  # False for `inspect`
    # Other graphs read this one's outputs. Unless a layer fuses, it only gets the lossy passes, and those keep the
    # types of all outputs but caches.
    needs_layers: bool = False
    becomes_half: bool | None = None  # whether the rest does, beside quantized weights. None leaves that to the target
    cache_sharing: CacheSharing = CacheSharing.ALONE
    partners: Sequence[Model] | None = None  # the graphs that make its inputs. None is those beside its file
    lossy_partners: Sequence[Model] = ()  # what the lossy passes have made of those. Its loss includes theirs

    def __post_init__(self) -> None:
        _require_known_values(self.options)
        for holds, error in _conflicts(self):
            if holds:
                raise UsageError(error) if isinstance(error, str) else error

    def with_options(self, **changes: Any) -> Settings:
        return replace(self, options=replace(self.options, **changes))

    def with_static_shapes(self) -> Settings:
        """For a model that keeps the graph capture that it had."""
        caller = self.caller if self.caller.shares_buffers else SHARED_BUFFER
        return replace(self, options=replace(self.options, graph_capture=True), caller=caller)

    @cached_property
    def kernel(self) -> Kernel:
        """The target in its release, with every other device that the caller may choose."""
        return kernel_for(self.options, self.caller)

    @cached_property
    def own_kernel(self) -> Kernel:
        """The target alone."""
        return replace(self.kernel, devices=())

    def has(self, feature: Feature) -> bool:
        """True if a release is named and has the feature. Without one, a model does not rely on it."""
        return self.kernel.version is not None and self.kernel.at(enforceable(self.kernel.version)).can(feature)

    @property
    def takes_non_causal(self) -> bool:
        """True if causal=0 may be written. An encoder can skip its padding only so, which is worth a later release."""
        feature = Feature.NON_CAUSAL
        is_open = self.kernel.version is None and self.kernel.can(feature)
        return self.has(feature) or (self.options.skip_padding and is_open and Kernel(CPU, INSTALLED).can(feature))

    @property
    def static_shapes(self) -> bool:
        """True if the provider replays one recorded step. The mask then has a fixed width, and no size is computed."""
        return bool(self.options.graph_capture)

    @property
    def leaves_shapes_open(self) -> bool:
        """True if the options leave it to the input whether the model is written for static shapes."""
        return self.options.graph_capture is None

    @property
    def asks_for_more_than_attention(self) -> bool:
        """True if an option names a pass that is of use even where no layer fuses."""
        options = self.options
        needs_layers = self.needs_layers or options.layout == "genai" or self.static_shapes or options.shared_buffer
        return bool(options.last_token_logits or options.skip_padding or options.precision) and not needs_layers

    @cached_property
    def padding(self) -> Padding:
        options = self.options
        if options.padding:
            return options.padding
        if options.layout == "genai" or self.static_shapes:
            return "right"
        if options.do_rotary or options.skip_padding or not self.kernel.can(Feature.ATTENTION_BIAS):
            return "compact"
        return self.kernel.target.padding

    @property
    def packed_qkv(self) -> bool:
        return self.kernel.target.packed_qkv if self.options.packed_qkv is None else self.options.packed_qkv

    @cached_property
    def do_rotary(self) -> bool:
        if self.options.do_rotary is not None:
            return self.options.do_rotary
        # Unless a release is named, leave out what would only narrow the range of releases that run the model.
        kernel = self.kernel
        needed, *_ = *self.features, Feature.OPERATOR
        oldest = kernel.at(enforceable(kernel.version or kernel.since(needed)))
        return kernel.target.do_rotary and self.padding != "any" and oldest.can(*_ROTARY_INSIDE)

    @property
    def guard(self) -> bool:
        """A guard sets a shape from the mask's values. That cannot be replayed, and TensorRT-RTX may not take it."""
        is_ruled_out = self.static_shapes or (self.options.layout == "genai" and self.kernel.target is TRT_RTX)
        return self.options.guard and not is_ruled_out

    @property
    def form(self) -> partial[Form]:
        """Makes a layer's form, with the fields that all layers share filled in."""
        return partial(Form, guard=self.guard, graph_capture=self.static_shapes)

    @property
    def features(self) -> list[Feature]:
        """What the provider needs for the model as a whole, whatever its layers use."""
        return [Feature.GRAPH_CAPTURE] if self.static_shapes else []

    @property
    def spare_positions(self) -> int:
        """Rows to add to a table whose length was not asked for. transformers.js numbers some tokens from 1."""
        return 1 if self.options.layout == "transformers.js" else 0

    @property
    def reads_padding(self) -> bool:
        """True if a later pass or the consumer takes a 0 in the mask for padding."""
        return self.options.last_token_logits or self.options.skip_padding or self.caller.reads_padding

    @property
    def is_lossy(self) -> bool:
        return bool(self.options.precision or self.cache_bits)

    @property
    def weight_bits(self) -> int | None:
        """The bits of a weight, if products become MatMulNBits."""
        return None if self.has_integer_products else BITS.get(self.options.precision or "")

    @property
    def has_integer_products(self) -> bool:
        """True if activations are rounded to 8 bits too, so that products are computed on integers.

        That is also the 8-bit form for transformers.js, since MatMulNBits is several times as slow on wasm.
        """
        options = self.options
        return options.precision == "w8a8" or (options.precision == "int8" and options.layout == "transformers.js")

    @property
    def cache_bits(self) -> int | None:
        return BITS.get(self.options.kv_cache or "")

    @property
    def half_type(self) -> int | None:
        """The type that float32 becomes, if any. Beside quantized weights, that is the target's usual type.

        The exact passes run once for `--precision all`, and so have to write a form that suits float16 too.
        """
        options = self.options
        if options.precision == "all" or self.becomes_half is not None:
            return None if self.becomes_half is False else TensorProto.FLOAT16
        if not self.weight_bits:
            return _HALVES.get(options.precision or "")
        is_gpu = self.kernel.target.name in (CUDA.name, DML.name, WEBGPU.name)
        return TensorProto.FLOAT16 if is_gpu else None


def _require_known_values(options: Options) -> None:
    choices = {"padding": Padding, "layout": FolderLayout, "precision": Precision, "kv_cache": KvCache}
    for name, allowed in choices.items():
        *others, last = get_args(allowed)
        if (value := getattr(options, name)) not in (None, *others, last):
            raise UsageError(f"--{name.replace('_', '-')} is {', '.join(others)} or {last}, not '{value}'.")
    if options.max_positions is not None and not 0 < options.max_positions <= MAX_POSITIONS:
        raise UsageError(f"--max-positions must be from 1 to {MAX_POSITIONS:,}.")
    if options.bits is not None and not 4 < options.bits <= _MOST_BITS:
        raise UsageError(
            f"--bits counts a weight's 4 or 8 bits and its share of a scale. It is over 4, and at most {_MOST_BITS}."
        )
    if options.block_size not in (None, *_BLOCK_SIZES):
        raise UsageError(f"--block-size is one of {', '.join(map(str, _BLOCK_SIZES))}.")


def _conflicts(settings: Settings) -> Iterator[tuple[object, str | UsageError]]:
    """Each row has a condition, and the error for it. The first row that holds is raised."""
    options, kernel, own = settings.options, settings.kernel, settings.own_kernel
    is_for_the_web = options.layout == "transformers.js"

    def lacks(feature: Feature, wanted: object, before: str, advice: str, on: Kernel = kernel) -> tuple[bool, str]:
        is_missing = bool(wanted) and not on.can(feature)
        return is_missing, f"{before} {on.why_not(feature)}.{advice}" if is_missing else ""

    yield (
        kernel.version and kernel.version < OLDEST,
        f"No form was tested before onnxruntime {show(OLDEST)}. Use that release or a later one.",
    )
    yield (
        not kernel.can(Feature.OPERATOR),
        f"No form of GroupQueryAttention is right on {kernel.target.name} in onnxruntime {options.ort_version}. "
        f"Use {show(kernel.since(Feature.OPERATOR))} or later, or leave the model unfused.",
    )
    if settings.static_shapes:
        yield (
            options.padding not in (None, "right"),
            NeedsDynamicShapes(f"--padding {options.padding} takes sizes from the mask. Use --padding right"),
        )
        is_missing, reason = lacks(Feature.GRAPH_CAPTURE, True, "", " Choose another --target")
        yield is_missing, NeedsDynamicShapes(reason.strip())
        yield is_for_the_web, NeedsDynamicShapes("it needs buffers of a fixed size, and transformers.js has none")
        yield options.skip_padding, NeedsDynamicShapes("--skip-padding takes sizes from the mask")
    yield lacks(
        Feature.ATTENTION_BIAS,
        options.padding == "any",
        "--padding any needs a bias, and",
        " Use --padding right or --padding compact, which need none.",
    )
    yield (
        options.padding == "any" and options.do_rotary,
        "--do-rotary cannot be exact with --padding any: the kernel numbers the tokens itself. "
        "Use --padding any --no-do-rotary, or --padding compact --do-rotary.",
    )
    for feature in _ROTARY_INSIDE:
        yield lacks(feature, options.do_rotary, "--do-rotary cannot be exact:", " Use --no-do-rotary.")
    yield lacks(Feature.PACKED_QKV, options.packed_qkv, "--packed-qkv cannot be used:", " Use --no-packed-qkv.")
    yield lacks(Feature.WINDOW_CACHE, options.window_cache, "--window-cache cannot be used:", " Leave it out.")
    yield (
        options.window_cache and is_for_the_web,
        "--window-cache needs buffers of a fixed size, and transformers.js has none. Leave it out.",
    )
    yield (
        options.precision == "all" and not is_for_the_web,
        "--precision all writes the files that transformers.js chooses from. Add --layout transformers.js.",
    )
    yield lacks(Feature.FLOAT32, options.precision == "all", "--precision all includes float32, and", "", own)
    yield (
        options.block_size and options.precision not in (*BITS, "all"),
        "--block-size needs --precision int4 or int8.",
    )
    yield (
        options.precision == "w8a8" and kernel.target is not CPU and not is_for_the_web,
        f"--precision w8a8 is for the CPU, whose integer kernel it uses. On {kernel.target.name}, "
        "quantize the weights alone with --precision int4 or int8, if that target has them.",
    )
    yield (
        options.bits and options.precision != "int4",
        f"--bits mixes 4 and 8 bits, so it cannot go with --precision {options.precision}. Leave that out.",
    )
    yield options.bits and not options.calibrate, "--bits has to run the model, which --no-calibrate rules out."
    yield lacks(WEIGHT_FEATURES[8], options.bits, "--bits gives some matrices 8 bits, and", " Use --precision int4.")
    yield options.exclude and not options.precision, "--exclude needs --precision."
    yield (
        options.calibration and not settings.is_lossy,
        "--calibration needs --precision, or --kv-cache with int4 or int8.",
    )
    yield (
        is_for_the_web and (options.precision == "bf16" or settings.cache_bits),
        "transformers.js takes caches of float32 or float16 only.",
    )
    if bits := settings.weight_bits:
        yield lacks(WEIGHT_FEATURES[bits], True, f"--precision {options.precision} cannot be used:", "", own)
    if bits := settings.cache_bits:
        yield lacks(CACHE_FEATURES[bits], True, f"--kv-cache {options.kv_cache} cannot be used:", "", own)
        needed = Kernel(CPU, None).since(Feature.QUANTIZED_CACHE)
        yield (
            options.verify and needed > INSTALLED,
            f"--kv-cache cannot be verified before onnxruntime {show(needed)}. Upgrade it.",
        )
