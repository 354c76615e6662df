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
from gqa_fuser.runtime.targets import TARGETS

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
        return f"It fuses for onnxruntime {release} or later." if named else f"It fuses with --ort-version {release}."
    others = [target.name for target in TARGETS if target is not settings.kernel.target and plans(target=target.name)]
    return f"It fuses for the target{'s' * (len(others) > 1)} {', '.join(others)}." if others else None
