"""Adapt a GroupQueryAttention node that was written for any target, so that the installed CPU provider runs it."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.graph.build import Builder
from gqa_fuser.runtime.gqa import Gqa, has_old_window, window_size
from gqa_fuser.runtime.session import INSTALLED


def on_cpu(b: Builder, gqa: Gqa[str], keys_seen: int | None, dtype: int) -> Gqa[str]:
    """The node with its window as the installed release counts it, and with any Q/K norm moved in front of it."""
    if keys_seen:
        gqa = replace(gqa, local_window_size=window_size(keys_seen, has_old_window(INSTALLED)))
    if gqa.q_norm_weight is None or gqa.is_packed:
        return gqa

    def normed(x_bsc: str | None, heads: int, weight: str | None) -> str:
        x_bshd = b.op("Reshape", x_bsc, [0, 0, heads, -1])
        return b.op("Reshape", b.rms_norm(x_bshd, weight, gqa.qk_norm_epsilon, dtype), [0, 0, -1])

    return replace(
        gqa,
        query=normed(gqa.query, gqa.num_heads, gqa.q_norm_weight),
        key=normed(gqa.key, gqa.kv_num_heads, gqa.k_norm_weight),
        q_norm_weight=None,
        k_norm_weight=None,
        qk_norm_epsilon=Gqa.qk_norm_epsilon,
    )
