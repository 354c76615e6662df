"""Build the planned nodes, and splice them into a copy of the model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.inference import SIZE_OP
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.passes.attention.block import Arrangement
from gqa_fuser.passes.attention.lower.bias import build_bias
from gqa_fuser.passes.attention.lower.caches import past_of, present_names
from gqa_fuser.passes.attention.lower.guards import Guards
from gqa_fuser.passes.attention.lower.pack import build_operands
from gqa_fuser.passes.attention.lower.plan import Plan
from gqa_fuser.passes.attention.lower.rotary import Rotaries
from gqa_fuser.passes.attention.lower.store import Store
from gqa_fuser.passes.attention.lower.views import converted, from_tokens
from gqa_fuser.passes.inputs import Inputs
from gqa_fuser.probe.evaluate import Evaluator


def emit(evaluator: Evaluator, plans: Sequence[Plan], clear_padding: bool) -> Model:
    """`clear_padding` zeroes the rows that the kernel leaves unspecified, for models in which others read them."""
    facts, index = evaluator.facts, evaluator.facts.index
    plans = [plan for plan in plans if not plan.is_kept]
    if not plans:
        return index.model.copy()
    pasts = [cache.past.tensor for plan in plans for cache in plan.block.caches if cache.past]
    from_mask = all(plan.block.mask.padded for plan in plans)
    store = Store(index)
    inputs = {
        scope: Inputs(
            Builder(index.model.opset, index.names, f"gqa_fuser/{number}" if number else "gqa_fuser"),
            facts,
            scope,
            None if from_mask else next(iter(pasts or facts.signature.pasts), None),
        )
        for number, scope in enumerate(index.main.walk())
    }
    emitters: dict[Scope, _Emitter] = {}
    for plan in plans:
        scope = plan.block.scope
        if scope not in emitters:
            emitters[scope] = _Emitter(evaluator, inputs[scope], store, plan, clear_padding)
        emitters[scope].layer(plan)
    _rebuild_sizes(inputs, set(emitters), set(pasts))
    return splice(index, {scope: each.b.nodes for scope, each in inputs.items() if each.b.nodes}, store.tensors)


class _Emitter:
    """The layers of one scope."""

    def __init__(self, evaluator: Evaluator, inputs: Inputs, store: Store, first: Plan, clear_padding: bool) -> None:
        self._inputs, self._b, self._store, self._clear_padding = inputs, inputs.b, store, clear_padding
        self._guards = Guards(inputs, first)
        self._rotaries = Rotaries(evaluator, inputs, self._guards, store)

    def layer(self, plan: Plan) -> None:
        inputs, b, block, form, rotary = self._inputs, self._b, plan.block, plan.form, plan.block.rotary
        operands = build_operands(inputs, self._store, plan)
        qkv, tables = [operands.query, operands.key, operands.value], ["", ""]
        if rotary and not form.do_rotary:
            qkv[0] = self._rotaries.rotate(plan, rotary, operands.query, block.heads)
            qkv[1] = self._rotaries.rotate(plan, rotary, operands.key, block.kv_heads)
        elif operands.packed and not form.qk_norm:
            qkv = [operands.packed, "", ""]
        if rotary and form.do_rotary:
            angles = self._rotaries.angles(plan, rotary)
            tables = [angles.cos, angles.sin]
        bias = build_bias(inputs, block) if form.attention_bias else ""
        weights = [norm.weight for norm in block.norms] if block.norms and form.qk_norm else [None, None]
        sinks, *norms = (np.array(x).astype(numpy_type(block.dtype)) if x else "" for x in (block.sinks, *weights))
        pasts = [past_of(inputs, block, cache) for cache in block.caches]
        last, total, counts = self._lengths(plan, bias)
        node = b.node(
            GQA,
            [*qkv, *pasts, last, total, *tables, "", bias, sinks, "", "", *norms, counts],
            [self._context(plan), *present_names(inputs, block)],
            name=block.label if block.existing else f"{block.label}/GroupQueryAttention",
            **_attributes(plan),
        )
        node.doc_string = plan.stamp

    def _lengths(self, plan: Plan, bias: str) -> tuple[str, str, str]:
        """seqlens_k, total_sequence_length and query_seqlens"""
        inputs, b = self._inputs, self._b
        int32 = functools.partial(b.op, "Cast", to=TensorProto.INT32)

        def per_row(ones_bt: str, size: Any) -> str:
            return (
                inputs.row_sums(ones_bt)
                if plan.compacts
                else b.op("Expand", inputs.size(size), inputs.size(inputs.signature.batch))
            )

        ones = inputs.ones_bt if plan.compacts else ""
        last = self._guards.apply(b.op("Sub", per_row(ones, inputs.total), 1), plan, bias)
        counts = int32(per_row(ones and inputs.newest(ones), inputs.signature.new)) if plan.form.query_seqlens else ""
        return int32(last), int32(inputs.scalar(inputs.total)), counts

    def _context(self, plan: Plan) -> str:
        """The operator's first output. Adds any nodes between it and the tensor that it replaces."""
        inputs, b, block = self._inputs, self._b, plan.block
        wanted, width = inputs.facts.seen_from(block.scope, block.context), block.heads * block.head_size
        result = output = b.name("context")
        if self._clear_padding and plan.compacts:
            unpadded = b.op("Cast", b.along("Unsqueeze", inputs.newest(inputs.ones_bt), [2]), to=TensorProto.BOOL)
            result = b.op("Where", unpadded, result, b.number(0, block.dtype))
        if block.heads_first or wanted.dims != (inputs.signature.batch, inputs.signature.new, width):
            arrangement = (
                Arrangement(1, block.heads, block.head_size) if block.heads_first else Arrangement(1, 1, width)
            )
            result = from_tokens(inputs, result, arrangement, wanted.dims)
        result = converted(inputs, result, block.dtype, wanted.dtype)
        if result == output:
            return block.context.name
        b.node("Identity", [result], [block.context.name])
        return output


def _attributes(plan: Plan) -> dict[str, Any]:
    """Those with their default value are left out, since older releases reject names that they do not know."""
    block, form = plan.block, plan.form
    usual = np.isclose(block.scale, block.head_size**-0.5, rtol=3e-7, atol=0)
    attributes = {
        "num_heads": block.heads,
        "kv_num_heads": block.kv_heads,
        "scale": None if usual else float(block.scale),
        "softcap": block.softcap,
        "qk_norm_epsilon": block.norms[0].epsilon if block.norms and form.qk_norm else None,
        "local_window_size": form.local_window_size,
        "do_rotary": int(form.do_rotary),
        "rotary_interleaved": int(form.do_rotary and bool(block.rotary and block.rotary.interleaved)),
    }
    return {name: value for name, value in attributes.items() if value}


def _rebuild_sizes(inputs: dict[Scope, Inputs], rewritten: set[Scope], pasts: set[Tensor]) -> None:
    """Take from the model's inputs every size that was read off a tensor that is going, or off the cache."""
    facts = next(iter(inputs.values())).facts
    replaced, wanted = set[Tensor](), set[Tensor]()
    for scope, each in inputs.items():
        for added in each.b.nodes:
            replaced.update(filter(None, map(scope.tensors.get, added.output)))
            wanted.update(filter(None, map(scope.lookup, added.input)))
    staying, changed = facts.index.used(also=wanted, replaced=replaced), pasts | replaced

    def holds_cache(tensor: Tensor) -> bool:
        while tensor not in changed and tensor.producer and tensor.producer.op in ("Cast", "Identity"):
            tensor = tensor.producer.required(0)
        return tensor in changed

    for scope, each in inputs.items():
        if not any(scope.path[: len(other.path)] == other.path for other in rewritten):
            continue
        for node in scope.leaves():
            source = node.input(0) if node.op in ("Shape", "Size") else None
            stale = source and (holds_cache(source) or (source.producer and source not in staying))
            info = facts[node.output] if stale or node.op == SIZE_OP else None
            if info and info.values and each.can_build(info.items):
                value = each.shape(info.items) if info.dims else each.scalar(info.items[0])
                each.b.node("Identity", [value], [node.output.name])
