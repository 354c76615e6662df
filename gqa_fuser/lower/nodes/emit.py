"""Build the planned nodes, and splice them into a copy of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.size import Size
from gqa_fuser.emit.mask_conventions import StepInputs, inputs_for
from gqa_fuser.graph.assertion import Assertions
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.lower.extent import Extent
from gqa_fuser.lower.guard_conditions import GuardConditions
from gqa_fuser.lower.nodes.bias import build_bias
from gqa_fuser.lower.nodes.caches import padded_values, pasts_of, present_names
from gqa_fuser.lower.nodes.guards import guarded
from gqa_fuser.lower.nodes.latent import Absorbed
from gqa_fuser.lower.nodes.pack import build_qkv
from gqa_fuser.lower.nodes.rotary import Rotaries
from gqa_fuser.lower.nodes.shown_weights import weights_outputs
from gqa_fuser.lower.nodes.sizes import rebuild_sizes
from gqa_fuser.lower.nodes.store import SharedConstants
from gqa_fuser.lower.nodes.verbatim import VerbatimBias
from gqa_fuser.lower.nodes.views import converted, from_tokens
from gqa_fuser.lower.nodes.windows import declare_windows
from gqa_fuser.lower.plan import Plan
from gqa_fuser.lower.restrictions import restrictions_of
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.runtime.gqa import Gqa, Lengths
from gqa_fuser.runtime.targets import CUDA


@dataclass(frozen=True)
class Emitted:
    model: Model
    outputs: list[str]  # the first of each plan's node


def emit(evaluator: Evaluator, plans: Sequence[Plan], clear_padding: bool) -> Emitted:
    """Writes the plans. `clear_padding` zeroes the outputs of padded tokens, in case other nodes read them."""
    facts = evaluator.facts
    index = facts.index
    if not plans:
        return Emitted(index.model, [])
    from_mask = all(plan.block.mask.has_width for plan in plans)
    builders = {}
    for number, scope in enumerate(index.main.walk()):
        builders[scope] = Builder(index.model.opset, index.names, f"gqa_fuser/{number}" if number else "gqa_fuser")
    store = SharedConstants(index)
    emitters: dict[tuple[Scope, Size], _Emitter] = {}
    outputs = []
    for plan in plans:
        scope = plan.block.scope
        past = plan.block.past
        if (scope, past) not in emitters:
            inputs = inputs_for(plan.form, builders[scope], facts, scope, past, from_mask)
            inputs.trusts_mask = plan.trusts_mask
            inputs.avoids_cudnn = plan.kernel.target is CUDA
            emitters[scope, past] = _Emitter(evaluator.for_past(past), inputs, store, clear_padding)
        outputs.append(emitters[scope, past].layer(plan))
    rebuild_sizes(facts, builders, [plan.block for plan in plans], from_mask)
    additions = {scope: builder.finish() for scope, builder in builders.items() if builder.taken_over}
    model = splice(index, additions, store.tensors)
    declare_windows(model, plans)
    return Emitted(model, outputs)


class _Emitter:
    """Builds the layers of one scope whose caches have one length."""

    def __init__(self, evaluator: Evaluator, inputs: StepInputs, store: SharedConstants, clear_padding: bool) -> None:
        self._inputs = inputs
        self._b = inputs.b
        self._store = store
        self._clear_padding = clear_padding
        self._assertions = Assertions(inputs.b)
        self._rotaries = Rotaries(evaluator, inputs, self._assertions, store)
        self._presents: dict[object, list[str]] = {}  # by a store, the cache outputs of the node that owns it

    def layer(self, plan: Plan) -> str:
        """Add the node, and return its first output."""
        block = plan.block
        extent = Extent(self._inputs, block)
        absorbed = Absorbed(self._inputs, self._store, block, block.latent) if block.latent else None
        gqa = self._with_operands(plan, absorbed)
        kept = None
        if block.mask.verbatim and block.mask.bias:
            kept = VerbatimBias(self._inputs, block, block.mask.verbatim, extent)
            gqa = replace(gqa, attention_bias=gqa.attention_bias and kept.for_the_operator())
        elif gqa.attention_bias:
            gqa = replace(gqa, attention_bias=build_bias(self._inputs, block))
        faults = GuardConditions(self._inputs, plan, kept.own_bhsk if kept else gqa.attention_bias, extent)
        gqa = self._with_lengths(self._with_constants(gqa, plan), faults, extent)
        presents = self._present_names(plan, absorbed)
        output = result = self._b.name("context")
        if kept and gqa.attention_bias:
            result = kept.with_blind_tokens(result, self._presents[block.store][1])
        result = absorbed.context(result) if absorbed else self._without_padded_values(block, result)
        output = self._context(plan, output, result)
        name = block.label if block.existing else f"{block.label}/GroupQueryAttention"
        gqa.write(self._b, [output, *presents, *weights_outputs(self._inputs, block)], name)
        return output

    def _with_operands(self, plan: Plan, absorbed: Absorbed | None) -> Gqa[str]:
        block = plan.block
        if absorbed:
            rows = absorbed.rows()
            past = absorbed.past()
            return replace(plan.operator, query=absorbed.query(), key=rows, value=rows, past_key=past, past_value=past)
        gqa = self._with_qkv(plan.operator, plan)
        if not plan.form.borrowed:
            past_key, past_value = pasts_of(self._inputs, block)
            return replace(gqa, past_key=past_key, past_value=past_value)
        empty = self._no_keys(plan, gqa)
        past_key, past_value = self._presents[block.store]
        return replace(gqa, key=empty, value=empty, past_key=past_key, past_value=past_value)

    def _no_keys(self, plan: Plan, gqa: Gqa[str]) -> str:
        block = plan.block
        width = block.kv_heads * block.head_size
        if plan.form.static_shapes:
            return self._b.op("Slice", gqa.query, [0, 0], [0, width], [1, 2])
        shape = self._inputs.shape([self._inputs.signature.batch, 0, width])
        return self._b.op("Expand", np.zeros((1, 0, 1), numpy_type(block.dtype)), shape)

    def _present_names(self, plan: Plan, absorbed: Absorbed | None) -> list[str]:
        block = plan.block
        if block.is_kv_reader:
            return [self._b.name("unused_present") for _ in block.caches if plan.gives_presents]
        self._presents[block.store] = absorbed.present_names() if absorbed else present_names(self._inputs, block)
        return self._presents[block.store]

    def _with_qkv(self, gqa: Gqa[str], plan: Plan) -> Gqa[str]:
        block = plan.block
        qkv = build_qkv(self._inputs, self._store, plan)
        if gqa.is_packed and qkv.packed:
            gqa = replace(gqa, query=qkv.packed)
        else:
            gqa = replace(gqa, query=qkv.query, key=qkv.key, value=self._padded_values(block, qkv.value))
        if block.rotary is None:
            return gqa
        if gqa.do_rotary:
            angles = self._rotaries.angles(plan, block.rotary)
            return replace(gqa, cos_cache=angles.cos, sin_cache=angles.sin)
        return replace(
            gqa,
            query=self._rotaries.rotate(plan, block.rotary, qkv.query, block.heads),
            key=self._rotaries.rotate(plan, block.rotary, qkv.key, block.kv_heads),
        )

    def _padded_values(self, block: AttentionBlock, value_bsc: str) -> str:
        if not block.pads_values:
            return value_bsc
        b = self._b
        value_bsgd = b.op("Reshape", value_bsc, [0, 0, block.kv_heads, block.value_size])
        return b.op("Reshape", padded_values(b, block, value_bsgd), [0, 0, -1])

    def _without_padded_values(self, block: AttentionBlock, context_bsc: str) -> str:
        if not block.pads_values:
            return context_bsc
        b = self._b
        context_bshd = b.op("Reshape", context_bsc, [0, 0, block.heads, block.head_size])
        return b.op("Reshape", b.slice(context_bshd, 0, block.value_size), [0, 0, -1])

    def _with_constants(self, gqa: Gqa[str], plan: Plan) -> Gqa[str]:
        block = plan.block

        def constant(values: Sequence[float]) -> str:
            return self._b.argument(np.array(values).astype(numpy_type(block.dtype)))

        if block.sinks:
            gqa = replace(gqa, head_sink=constant(block.sinks))
        if block.norms and gqa.q_norm_weight:
            query, key = block.norms
            gqa = replace(gqa, q_norm_weight=constant(query.weight), k_norm_weight=constant(key.weight))
        return gqa

    def _with_lengths(self, gqa: Gqa[str], faults: GuardConditions, extent: Extent) -> Gqa[str]:
        plan = faults.plan
        inputs = self._inputs
        last_b = guarded(self._assertions, self._last_b(plan, extent), restrictions_of(plan), faults)
        gqa = replace(gqa, seqlens_k=inputs.as_int32(last_b), total_sequence_length=self._total(plan, extent))
        if not gqa.query_seqlens:
            return gqa
        is_right_padded = plan.lengths is Lengths.TOKENS and not plan.compacts
        new = inputs.size(inputs.signature.new)
        news_b = inputs.row_sums(inputs.valid_bs) if is_right_padded else extent.for_each_row(new)
        return replace(gqa, query_seqlens=inputs.as_int32(news_b))

    def _last_b(self, plan: Plan, extent: Extent) -> str:
        """The index of each row's last key. A compacted row ends in its new padding, which the next step overwrites."""
        inputs = self._inputs
        if not plan.compacts:
            return inputs.last_b(inputs.counts_b if plan.lengths is Lengths.TOKENS else extent.totals_b)
        cached_b = self._b.op("Sub", inputs.counts_b, inputs.row_sums(inputs.valid_bs))
        return self._b.op("Add", cached_b, inputs.size(inputs.signature.new - 1))

    def _total(self, plan: Plan, extent: Extent) -> str:
        """The total_sequence_length input. It is the mask's width for providers that read it on the host."""
        b = self._b
        if plan.totals_the_longest_row:
            return self._inputs.as_int32(b.along("Squeeze", self._inputs.reach, [0]))
        return b.cast(b.along("Squeeze", extent.total, [0]), TensorProto.INT32)

    def _context(self, plan: Plan, output: str, result: str) -> str:
        """The name of the operator's first output. Adds any nodes between `result` and the tensor that it replaces."""
        inputs = self._inputs
        b = self._b
        block = plan.block
        wanted = inputs.facts.seen_from(block.scope, block.context)

        if self._clear_padding and plan.lengths is Lengths.TOKENS and not (plan.compacts or plan.form.counted):
            unpadded_bs1 = b.cast(b.along("Unsqueeze", inputs.valid_bs, [2]), TensorProto.BOOL)
            result = b.op("Where", unpadded_bs1, result, b.number(0, block.dtype))
        flat = (inputs.signature.batch, inputs.signature.new, block.heads * block.value_size)
        if block.heads_first or wanted.dims != flat:
            result = from_tokens(inputs, result, block.context_arrangement, wanted.dims)
        result = converted(b, result, block.dtype, wanted.dtype)
        if result == output:
            return block.context.name
        b.node("Identity", [result], [block.context.name])
        return output
