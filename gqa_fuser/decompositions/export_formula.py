"""Decompose a GroupQueryAttention node that gqa-fuser wrote, together with its adapters, into the export's formula."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions import adapters
from gqa_fuser.decompositions.adapters import Absorption, LatentPart, OwnMask, made_by
from gqa_fuser.decompositions.decomposition import Heads
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.gqa import GqaDecomposer, has_past, read_gqa, require_readable
from gqa_fuser.decompositions.gqa_lengths import LengthsReader
from gqa_fuser.decompositions.inlining import OPERATORS_SINCE, InlinedDecomposition
from gqa_fuser.graph.fusion import FusedLayer, Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.runtime.gqa import Gqa, Lengths

_FLOAT = TensorProto.FLOAT
_SWAMPING = 1e30  # times the lowest float16, this is still finite in float32
_BLIND_TRAITS = {Trait.CLEARS_BLIND: True, Trait.AVERAGES_BLIND: False}


def has_adapters(facts: Facts, node: Node) -> bool:
    """True if gqa-fuser wrote the node, and its decomposition alone would not be the export's layer."""
    if node not in facts.fused.layers:
        return False
    gqa = Gqa.read(node)
    return _has_own_mask(facts, node) or adapters.is_absorbed(gqa) or adapters.has_padded_values(gqa)


def has_interrupted_adapters(facts: Facts) -> bool:
    """True if the adapters after some node are not whole, as when the last token is selected among them."""
    with attempt("to find the adapters after each node") as outcome:
        for node in (node for node in facts.fused.layers if has_adapters(facts, node)):
            gqa = Gqa.read(node)
            has_fix = _is_verbatim(facts.fused.layers[node]) and gqa.attention_bias
            context = adapters.find_blind_fix(facts, node).result if has_fix else node.output
            if adapters.is_absorbed(gqa):
                adapters.find_absorption(facts, node, context)
            elif adapters.has_padded_values(gqa):
                adapters.find_narrow_values(node, context, is_reader=True)
    return bool(outcome.refused)


def has_export_masks(facts: Facts) -> bool:
    """True if every layer gets the export's own mask back, so that padded tokens have their old values throughout."""
    return all(
        _has_own_mask(facts, node) and _clears_blind_tokens(facts, node) is not None for node in facts.fused.layers
    )


def _has_own_mask(facts: Facts, node: Node) -> bool:
    """True if the export's mask is still in the model. A causal one that is not recognised is read as any bias is."""
    record = facts.fused.layers[node]
    bias = Gqa.read(node).attention_bias
    if bias and not _is_verbatim(record) and "causal_bias" in record.guards:
        with attempt("the bias as the export's own mask") as outcome:
            adapters.find_own_bias(facts, bias, is_verbatim=False)
        return not outcome.refused
    return _is_verbatim(record)


def _clears_blind_tokens(facts: Facts, node: Node) -> bool | None:
    """True if the export had the standard Attention operator, which gives zeros for a token that sees no key.

    None if the model does not show whether it had.
    """
    record = facts.fused.layers[node]
    gqa = Gqa.read(node)
    if gqa.head_sink or facts.index.model.opset < OPERATORS_SINCE:
        return False
    if _is_verbatim(record) and gqa.attention_bias:
        return not adapters.find_blind_fix(facts, node).averages
    return next((clears for trait, clears in _BLIND_TRAITS.items() if trait in record.traits), None)


def _is_verbatim(record: FusedLayer) -> bool:
    return record.form is not None and record.form.verbatim


class ExportFormulas:
    """Decomposes the layers of one model, in the order of the graph."""

    def __init__(self, reader: LengthsReader) -> None:
        self._reader = reader
        self._values: dict[Tensor | None, str] = {}  # by an operator's padded present, the values without the padding

    def decompose(self, e: InlinedDecomposition) -> ExistingGqa:
        """The new nodes take over the tensors in which the adapters end."""
        record = e.facts.fused.layers[e.node]
        if _has_own_mask(e.facts, e.node):
            require_readable(e)
            found = ExistingGqa.of(e.node, Lengths.SLOTS, record, binary=False)
        else:
            found = read_gqa(e, self._reader)
        formula = _Formula(e, found, record, self._values)
        found = replace(found, keeps_padded_tokens=formula.keeps_padded_tokens)
        e.stand_for(found)
        formula.spell()
        return found


class _Formula(GqaDecomposer):
    def __init__(
        self, e: InlinedDecomposition, found: ExistingGqa, record: FusedLayer, values: dict[Tensor | None, str]
    ) -> None:
        super().__init__(e, found, has_past(e))
        self._e: InlinedDecomposition = e
        self._facts = e.facts
        self._record = record
        self._values = values
        self._is_static = Trait.STATIC in record.traits
        has_fix = _is_verbatim(record) and self._gqa.attention_bias is not None
        self._blind_fix = adapters.find_blind_fix(e.facts, e.node) if has_fix else None
        self._has_own_mask = _has_own_mask(e.facts, e.node)
        self._own_mask = self._find_own_mask()
        self._clears = _clears_blind_tokens(e.facts, e.node)

    @property
    def keeps_padded_tokens(self) -> bool:
        """True if padded tokens get the values that the export gave them."""
        return self._has_own_mask and (self._own_mask is None or self._clears is not None)

    def spell(self) -> None:
        e = self._e
        context = self._blind_fix.result if self._blind_fix else e.node.output
        if adapters.is_absorbed(self._gqa):
            self._spell_latent(adapters.find_absorption(self._facts, e.node, context))
        elif adapters.has_padded_values(self._gqa):
            self._spell_narrow(adapters.find_narrow_values(e.node, context, is_reader=bool(self._shared)))
        else:
            e.outputs = (context, *e.node.outputs[1:])
            super().spell()

    def _typed(self, tensor: Tensor) -> str:
        """The tensor in the layer's type."""
        return self._b.convert(tensor, self._facts[tensor].dtype, self._e.dtype)

    # The mask

    def _find_own_mask(self) -> OwnMask | None:
        facts = self._facts
        bias = self._gqa.attention_bias
        if not self._has_own_mask:
            return None
        if bias:
            return adapters.as_own_mask(facts, adapters.find_own_bias(facts, bias, _is_verbatim(self._record)))
        faults = self._found.faults("plain_mask")
        if faults:
            return adapters.as_own_mask(facts, adapters.find_checked_bias(facts, faults))
        if facts.fusion and facts.fusion.restricts("plain_mask"):
            found = "GroupQueryAttention that has neither a bias nor a guard, so the export's mask is gone"
            raise Refuse(Code.OPERATOR_FORM, f"{found}. Use the original export")
        return None

    def _attend(self, given: Heads) -> str:
        e = self._e
        if not self._has_own_mask:
            return super()._attend(given)
        if self._own_mask is None:
            return e.attend(given, [], self._sinks())
        if self._clears:
            return e.attention_operator(given, self._as_one_bias(self._own_mask))
        return e.attend_through(given, self._masking(self._own_mask), self._sinks())

    def _masking(self, mask: OwnMask) -> Callable[[str], str]:
        """The function from float32 scores to the masked ones."""
        b = self._b
        bias = b.convert(mask.bias, self._facts[mask.bias].dtype, _FLOAT)
        if self._facts[mask.bias].dtype == TensorProto.FLOAT16 and self._blind_fix and not self._e.is_for_lifting:
            # The lowest float16 does not swamp a float32 score, and the input treats such a token as blind.
            is_lowest = b.op("Less", bias, b.number(adapters.LOWEST_HALF, _FLOAT))
            bias = b.op("Where", is_lowest, b.op("Mul", bias, b.number(_SWAMPING, _FLOAT)), bias)
        if mask.condition is None:
            return lambda scores: b.op("Add", scores, bias)
        return lambda scores: b.op(
            "Where", mask.condition, *((scores, bias) if mask.shows_where_true else (bias, scores))
        )

    def _as_one_bias(self, mask: OwnMask) -> str:
        """onnxruntime's Attention does not broadcast its mask over the queries."""
        b = self._b
        if mask.condition:
            bias = b.convert(self._masking(mask)(b.number(0, _FLOAT)), _FLOAT, self._e.dtype)
        elif (self._facts[mask.bias].shape or ())[-2:-1] == (self._facts.signature.new,):
            return self._typed(mask.bias)
        else:
            bias = self._typed(mask.bias)
        return b.op("Expand", bias, b.op("Concat", b.along("Unsqueeze", self._new, [0]), [1], axis=0))

    # The cache

    def _appended(self, past: Tensor | None, new_bgsd: str) -> str:
        if not self._is_static:
            return super()._appended(past, new_bgsd)
        b = self._b
        scatter = adapters.find_scatter(self._facts, self._gqa, new_size=self._stored_size(past))
        self._require_one_write(scatter.indices)
        indices = b.convert(scatter.indices, self._facts[scatter.indices].dtype, TensorProto.INT64)
        if scatter.op == "TensorScatter":
            is_for_each_row = self._facts[scatter.indices].dims == (self._facts.signature.batch,)
            batch = b.along("Unsqueeze", self._e.length(self._gqa.query, 0), [0])
            return b.op(scatter.op, past, new_bgsd, indices if is_for_each_row else b.op("Expand", indices, batch))
        if scatter.op == "ScatterElements":
            return b.op(scatter.op, past, indices, new_bgsd, axis=2)
        if list(scatter.order) == sorted(scatter.order):
            return b.op(scatter.op, past, indices, new_bgsd)
        old, new = (b.op("Transpose", each, perm=list(scatter.order)) for each in (past, new_bgsd))
        return b.op("Transpose", b.op(scatter.op, old, indices, new), perm=np.argsort(scatter.order).tolist())

    def _stored_size(self, past: Tensor | None) -> int:
        assert past
        return self._e.fixed(past, -1)

    def _require_one_write(self, indices: Tensor) -> None:
        """The lengths show only where the keys were written. The guard also read where the values were."""
        faults = self._found.faults("write_slots")
        if faults and not self._facts.reads(faults) <= self._facts.reads(indices):
            found = "GroupQueryAttention whose static keys and values were written at indices from different inputs"
            raise Refuse(Code.OPERATOR_FORM, f"{found}. Use the original export")

    # Narrow values

    def _spell_narrow(self, narrow: adapters.NarrowValues) -> None:
        e = self._e
        gqa = self._gqa
        query_bshd, key_bsgd, _ = self._operands()
        query_bhsd = self._rotated(self._normed(query_bshd, gqa.q_norm_weight))
        if narrow.new_bsgd and narrow.past:
            key = self._appended(gqa.past_key, self._rotated(self._normed(key_bsgd, gqa.k_norm_weight)))
            value = self._appended(narrow.past, e.heads_first(self._typed(narrow.new_bsgd)))
            self._values |= dict.fromkeys(filter(None, e.node.outputs[2:3]), value)
        elif self._shared and self._shared[1] in self._values:
            key, value = e.borrowed(self._shared[0]), self._values[self._shared[1]]
        else:
            raise adapters.changed("shared values")
        given = Heads(query_bhsd, key, value, heads=gqa.num_heads, kv_heads=gqa.kv_num_heads, size=self._size)
        e.outputs = (narrow.result, (*e.node.outputs, None)[1], narrow.present)
        e.finish(e.merge_heads(self._attend(given)), key, value)

    # Latent attention

    def _spell_latent(self, absorption: Absorption) -> None:
        e = self._e
        b = self._b
        presents = [self._latent_present(part) for part in absorption.parts]
        parts_b1tc = [
            present if len(e.dims(part.past)) == 4 else b.along("Unsqueeze", present, [1])
            for part, present in zip(absorption.parts, presents, strict=True)
        ]
        rows_b1tc = b.concat(parts_b1tc, axis=3)
        keys = b.op("MatMul", rows_b1tc, b.op("Transpose", self._typed(absorption.key_matrices), perm=[0, 2, 1]))
        channels = e.fixed(absorption.value_matrices, 1)
        is_first_part = channels == e.fixed(absorption.parts[0].past, -1)
        leading_b1tc = parts_b1tc[0] if is_first_part else b.slice(rows_b1tc, 0, channels)
        values = b.op("MatMul", leading_b1tc, self._typed(absorption.value_matrices))
        heads = self._gqa.num_heads
        given = Heads(self._typed(absorption.query_bhsd), keys, values, heads=heads, kv_heads=heads, size=self._size)
        e.outputs = (absorption.result, *(part.present for part in absorption.parts))
        e.finish(e.merge_heads(self._attend(given)), *presents)

    def _latent_present(self, part: LatentPart) -> str:
        b = self._b
        *leading, _, width = self._e.dims(part.past)
        flattening = made_by(part.new_bsc, "Reshape")
        if flattening and self._facts[flattening.required(0)].shape == (*leading, self._facts.signature.new, width):
            new = self._typed(flattening.required(0))
        else:
            new = self._typed(part.new_bsc)
            new = b.along("Unsqueeze", new, [1]) if len(leading) > 1 else new
        return b.op("Concat", self._typed(part.past), new, axis=len(leading))
