"""LongRoPE turns every token by other angles once the sequence passes a length, so the cached keys go stale there.

onnxruntime-genai computes them again for a few model types, each at a length of its own. Anywhere else a guard raises.
"""

from __future__ import annotations

from typing import Any

from gqa_fuser.layouts.genai.loop import is_guarded
from gqa_fuser.layouts.genai.values import CONFIG, Warn
from gqa_fuser.layouts.package import LayoutJob
from gqa_fuser.lower.restrictions import STALE_KEYS
from gqa_fuser.runtime.targets import DML

GENERIC_TYPE = "decoder"

_RECOMPUTES_AFTER = {"phi3": 4096, "phi3small": 8192}


def fit_angles(job: LayoutJob, entries: dict[str, Any], warn: Warn) -> None:
    """Give the config's model the type that recomputes at the switch. Only the generic type is replaced.

    If the provider takes no guards, the context ends where the angles change.
    """
    change = job.model.fusion.angle_change if job.model.fusion else None
    if change is None or change >= entries["context_length"]:
        return
    if job.options.guard and not is_guarded(job):
        entries["context_length"] = change
        warn(
            f"context_length in {CONFIG} is {change:,}: the rotary's angles change there, and no guard can check them."
        )
        return
    is_switch = any(each.code == STALE_KEYS.code for each in job.report.restrictions)
    fitting = next((name for name, length in _RECOMPUTES_AFTER.items() if length == change), None)
    if is_switch and fitting and job.report.target != DML.name and entries.get("type") == GENERIC_TYPE:
        entries["type"] = fitting
