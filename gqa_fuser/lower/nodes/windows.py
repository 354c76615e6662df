"""The declared lengths of the caches that become buffers of one window, or stop being so."""

from __future__ import annotations

from collections.abc import Sequence

from gqa_fuser.analysis.signature import NEW, PAST, StateKind
from gqa_fuser.graph.model import Model
from gqa_fuser.lower.plan import Plan


def declare_windows(model: Model, plans: Sequence[Plan]) -> None:
    """Renames the caches' length axes. onnxruntime takes axes of one name to be equally long, and plans memory so."""
    lengths: dict[str, str] = {}
    for plan in plans:
        if plan.form.window_cache == (plan.block.cache_kind is StateKind.WINDOWED):
            continue
        window = f"window_cache_{plan.block.mask.window}"
        for side in plan.block.caches:
            assert side.past and side.present
            lengths[side.past.tensor.name] = window if plan.form.window_cache else PAST
            lengths[side.present.name] = window if plan.form.window_cache else f"{PAST} + {NEW}"
    graph = model.proto.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim[2:3] if value.name in lengths else ():
            dim.dim_param = lengths[value.name]
