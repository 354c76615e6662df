"""What to tell a user whose model overflows half precision. It names no type that the target or the caller rejects."""

from __future__ import annotations

from gqa_fuser.ir.settings import Settings
from gqa_fuser.runtime.targets import Feature


def bfloat16_advice(settings: Settings) -> str:
    """The end of a sentence that offers bfloat16, or nothing."""
    takes_it = settings.kernel.can(Feature.BFLOAT16) and settings.options.layout != "transformers.js"
    return ", or use --precision bf16" if takes_it else ""


def overflow_advice(settings: Settings) -> str:
    """A sentence with the remedies that these settings allow."""
    options = settings.options
    if options.precision == "fp16":
        return f"Keep the nodes that are too large for float16 in float32 with --exclude{bfloat16_advice(settings)}."
    if settings.half_type and settings.weight_bits:
        return "Leave the layers that suffer unquantized with --exclude, or use --target cpu, which keeps float32."
    return "Leave the layers that suffer as they are with --exclude."
