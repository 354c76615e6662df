"""Options, checked against the target and with its defaults filled in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.options import FolderLayout, Options, Padding
from gqa_fuser.ort.releases import OLDEST, Version, parse_version, show
from gqa_fuser.ort.targets import FEATURES, TARGETS
from gqa_fuser.report import Target

DEFAULT_POSITIONS = 32768
_EFFECTS = {
    "error": "rejects",
    "ignored": "silently ignores",
    "wrong": "gives wrong results with",
    "unknown": "is not known to be right with",
}


@dataclass(frozen=True)
class Kernel:
    """A target in one release, or without `version` in the newest."""

    target: Target
    version: Version | None

    def status(self, feature: str) -> str:
        support = self.target.features[feature]
        return support.before if self.version and self.version < self.since(feature) else support.status

    def can(self, *features: str) -> bool:
        return all(self.status(feature) == "right" for feature in features)

    def since(self, feature: str) -> Version:
        return parse_version(self.target.features[feature].since or show(OLDEST))

    def why_not(self, feature: str) -> str:
        release = f" in onnxruntime {show(self.version)}" if self.version else ""
        return f"{self.target.name}{release} {_EFFECTS[self.status(feature)]} {FEATURES[feature]}"


@dataclass(frozen=True)
class Settings:
    kernel: Kernel
    padding: Padding
    packed_qkv: bool
    do_rotary: bool
    guard: bool
    max_positions: int | None  # as asked for
    spare_positions: int  # rows to add to a bound that was not asked for


def find_target(name: str) -> Target:
    wanted = name.lower().removesuffix("executionprovider")
    for target in TARGETS:
        if wanted in (target.name, (target.provider or target.name).lower().removesuffix("executionprovider")):
            return target
    raise UsageError(f"There is no target '{name}'. Choose one of: {', '.join(target.name for target in TARGETS)}.")


def resolve(options: Options) -> Settings:
    for name, value, allowed in (("padding", options.padding, Padding), ("layout", options.layout, FolderLayout)):
        if value is not None and value not in get_args(allowed):
            raise UsageError(f"--{name} is {' or '.join(get_args(allowed))}, not '{value}'.")
    if options.max_positions is not None and not 0 < options.max_positions <= MAX_POSITIONS:
        raise UsageError(f"--max-positions must be from 1 to {MAX_POSITIONS:,}.")
    target = find_target(options.target)
    kernel = Kernel(target, parse_version(options.ort_version) if options.ort_version else None)
    if kernel.version and kernel.version < OLDEST:
        raise UsageError(f"No form was tested before onnxruntime {show(OLDEST)}. Use that release or a later one.")
    if not kernel.can("operator"):
        raise UsageError(
            f"No form of GroupQueryAttention is right on {target.name} in onnxruntime {options.ort_version}. "
            f"Use {show(kernel.since('operator'))} or later, or leave the model unfused."
        )

    if options.padding == "any" and not kernel.can("attention_bias"):
        raise UsageError(
            f"--padding any needs a bias, and {kernel.why_not('attention_bias')}. Use --padding right, which raises "
            "on other masks."
        )
    if options.padding == "any" and options.do_rotary:
        raise UsageError(
            "--do-rotary cannot be exact with --padding any: the kernel numbers the tokens itself. "
            "Use --padding any --no-do-rotary, or --padding right --do-rotary."
        )
    for feature in ("do_rotary", "do_rotary_padded") if options.do_rotary else ():
        if not kernel.can(feature):
            raise UsageError(f"--do-rotary cannot be exact: {kernel.why_not(feature)}. Use --no-do-rotary.")
    if options.packed_qkv and not kernel.can("packed_qkv"):
        raise UsageError(f"--packed-qkv cannot be used: {kernel.why_not('packed_qkv')}. Use --no-packed-qkv.")

    right = options.do_rotary or options.layout == "genai" or not kernel.can("attention_bias")
    padding = options.padding or ("right" if right else target.padding)
    # Unless a release is named, leave out what would only narrow the range of releases that run the model.
    everywhere = Kernel(target, kernel.version or kernel.since("operator"))
    rotates = target.do_rotary and padding == "right" and everywhere.can("do_rotary", "do_rotary_padded")
    return Settings(
        kernel=kernel,
        padding=padding,
        packed_qkv=target.packed_qkv if options.packed_qkv is None else options.packed_qkv,
        do_rotary=rotates if options.do_rotary is None else options.do_rotary,
        # With TensorRT-RTX, genai passes a mask of fixed width, which the guards take for padding.
        guard=options.guard and not (options.layout == "genai" and target.name == "trt-rtx"),
        max_positions=options.max_positions,
        spare_positions=int(options.layout == "transformers.js"),  # it numbers some families' tokens from 1
    )
