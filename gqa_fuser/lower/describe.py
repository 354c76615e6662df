"""Describe blocks and plans for the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.block import AttentionBlock, Mask
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lower.nodes.caches import is_direct
from gqa_fuser.lower.plan import DTYPES, Plan
from gqa_fuser.report import Attention
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.releases import Version, oldest_loader, show
from gqa_fuser.runtime.session import INSTALLED
from gqa_fuser.runtime.targets import Feature

_MIB = 2**20


def describe(block: AttentionBlock) -> Attention:
    return Attention(
        dtype=DTYPES[block.dtype].value,
        heads=block.heads,
        kv_heads=block.kv_heads,
        head_size=block.head_size,
        scale=block.scale,
        rotary=_rotary_kind(block),
        rotary_dims=block.rotary.dims if block.rotary else None,
        window=block.mask.window,
        softcap=block.softcap,
        sinks=block.sinks is not None,
        mask=_mask_kind(block.mask),
        cache=block.has_past,
        causal=block.mask.is_causal,
        cache_kind=_cache_kind(block),
        value_size=block.value_size if block.value_size != block.head_size else None,
    )


def _cache_kind(block: AttentionBlock) -> Any:
    if block.is_kv_reader or block.latent:
        return "shared" if block.is_kv_reader else "latent"
    return block.cache_kind.value if block.cache_kind else None


def _rotary_kind(block: AttentionBlock) -> Literal["half", "interleaved", "unproven"] | None:
    if block.rotary:
        return "interleaved" if block.rotary.interleaved else "half"
    return "unproven" if block.rotary_left else None


def _mask_kind(mask: Mask) -> Literal["causal", "causal+padding", "custom"]:
    if mask.bias or mask.verbatim:
        return "custom"
    return "causal+padding" if mask.padded else "causal"


def can_share_buffers(facts: Facts, plans: Sequence[Plan], settings: Settings) -> bool:
    """True if every cache is a fused layer's, and every length comes from the mask."""
    signature = facts.signature
    sides = [side for plan in plans for side in plan.block.caches]
    pasts = {side.past.tensor for side in sides if side.past and side.present}
    if not pasts or pasts != set(signature.presents) or isinstance(signature.past, int):
        return False
    if not all(side.past or side.buffer for side in sides) or not all(plan.block.mask.has_width for plan in plans):
        return False
    if any(_shares_keys_alone(facts, plan.block) for plan in plans) and not settings.has(Feature.HALF_SHARED):
        return False
    if signature.of_kind(StateKind.TRIMMED) or _others_read_presents(facts, [plan.block for plan in plans]):
        return False
    return _are_measured_within(pasts, {plan.block.scope for plan in plans})


def _others_read_presents(facts: Facts, blocks: Sequence[AttentionBlock]) -> bool:
    """True if other nodes read a latent layer's presents. A shared buffer would give them its spare slots too."""
    presents = {side.present for block in blocks if block.latent for side in block.caches if side.present}
    if not presents:
        return False
    operands = {operand.tensor for block in blocks for operand in block.operands}
    staying = facts.index.used(also=operands, replaced=presents | {block.context for block in blocks})
    readers = [node for present in presents for node in present.consumers if present in node.value_reads]
    return any(not staying.isdisjoint(node.outputs) for node in readers)


def _shares_keys_alone(facts: Facts, block: AttentionBlock) -> bool:
    """True if only the keys, or only the values, can be a shared buffer. An older kernel then clears that buffer."""
    if block.latent:
        return len(set(block.caches)) == 1
    key, value = (is_direct(facts, block, side) for side in block.caches)
    return key != (value and not block.pads_values)


def fills_static_caches(facts: Facts, plans: Sequence[Plan]) -> bool:
    """True if the operator writes every static cache, and the model has no other cache."""
    pasts = {side.past.tensor for plan in plans for side in plan.block.caches if side.past}
    return bool(pasts) and pasts == set(facts.signature.static) and not facts.signature.caches


def _are_measured_within(pasts: set[Tensor], scopes: set[Scope]) -> bool:
    """True if every node that reads a past's shape is in one of these scopes. No other such node is rewritten."""
    readers = [node for past in pasts for node in past.consumers if node.op == "Shape"]
    return all(any(map(node.scope.is_within, scopes)) for node in readers)


def window_savings(plans: Sequence[Plan], context: int) -> Iterator[str]:
    owners = [plan for plan in plans if plan.block.has_past and not plan.block.is_kv_reader]
    windowed = [plan for plan in owners if plan.form.window_cache]
    if not windowed:
        return
    full = sum(_bytes_per_token(plan.block) * context for plan in owners)
    saved = sum(_bytes_per_token(plan.block) * max(context - (plan.block.mask.window or 0), 0) for plan in windowed)
    yield (
        f"Window-sized caches, in {len(windowed)} of {len(owners)} layers, save {saved / _MIB:,.1f} of "
        f"{full / _MIB:,.1f} MiB a sequence at {context:,} tokens."
    )


def _bytes_per_token(block: AttentionBlock) -> int:
    return block.kv_heads * (block.head_size + block.value_size) * numpy_type(block.dtype).itemsize


def oldest_release(facts: Facts) -> Version:
    """The oldest release of onnxruntime that loads the model, whatever is done to it."""
    model = facts.index.model
    return oldest_loader(model.proto.ir_version, model.opset) or INSTALLED


def warnings(facts: Facts, plans: Sequence[Plan], kernel: Kernel) -> Iterator[str]:
    if any(plan.block.dtype == TensorProto.BFLOAT16 for plan in plans) and not kernel.can(Feature.BFLOAT16):
        yield "The CPU provider runs no bfloat16 model, fused or not. For a GPU, pass --target cuda."
    for opener in dict.fromkeys(plan.block.mask.opened_by for plan in plans if plan.block.mask.opened_by):
        yield f"The fused model takes text only: it raises if '{opener}' marks an image or a bidirectional prefix."
    if plans and kernel.target.features[Feature.OPERATOR].evidence != "run":
        yield f"What {kernel.target.name} computes was read, not run. Check with `gqa-fuser verify --provider`."
    model = facts.index.model
    if kernel.version and kernel.version < oldest_release(facts):
        yield (
            f"The model's IR version ({model.proto.ir_version}) or opset ({model.opset}) needs onnxruntime "
            f"{show(oldest_release(facts))}, so {show(kernel.version)} will not load it. Export it with an older opset."
        )
