"""Advice for a layer that was understood and refused. It names only settings under which planning does succeed."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from gqa_fuser.analysis.signature import Signature
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lower.plan import plan_layer
from gqa_fuser.runtime.releases import parse_version
from gqa_fuser.runtime.targets import CPU, TARGETS

# The releases in which some kernel has gained a feature, the oldest first.
_RELEASES = sorted(
    {support.since for target in TARGETS for support in target.features.values() if support.since}, key=parse_version
)


def remedy(block: AttentionBlock, signature: Signature, settings: Settings) -> str | None:
    """A sentence on the release or the targets for which the layer would fuse. None if there are none."""

    def plans(**changes: Any) -> bool:
        with suppress(Refuse, UsageError):
            return bool(plan_layer(block, signature, settings.with_options(**changes), settings.config))
        return False

    if plans():  # it was refused for the sake of other layers
        return None
    named = settings.kernel.version
    later = [each for each in _RELEASES if named is None or parse_version(each) > named]
    if release := next((each for each in later if plans(ort_version=each)), None):
        if named:
            return f"It fuses for onnxruntime {release} or later."
        if _gains_only_on_padding(block, signature, settings) and plans(skip_padding=True):
            return f"It fuses with --skip-padding. So it does with --ort-version {release}, but slows short texts down."
        return f"It fuses with --ort-version {release}."
    others = [target.name for target in TARGETS if target is not settings.kernel.target and plans(target=target.name)]
    return f"It fuses for the target{'s' * (len(others) > 1)} {', '.join(others)}." if others else None


def _gains_only_on_padding(block: AttentionBlock, signature: Signature, settings: Settings) -> bool:
    """True for an encoder of padded text. With a bias and no cache to save, the CPU's kernel is slower than MatMuls."""
    is_open = not isinstance(signature.batch, int) and not isinstance(signature.new, int)
    mask, verbatim = signature.mask, block.mask.verbatim
    is_by_token = mask is not None and signature.infos[mask].shape == (signature.batch, signature.total)
    has_padding = is_by_token and verbatim is not None and verbatim.hides_zeros
    return settings.kernel.target is CPU and not signature.states and is_open and has_padding
