"""`--last-token-logits`: run the head, and whatever only the head reads, on each row's last unpadded token."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorShapeProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.signature import NEW, Role
from gqa_fuser.analysis.tokenwise import Mark, Place, Span
from gqa_fuser.emit.reordering import constant_shape
from gqa_fuser.errors import UsageError, VerificationError
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.fusion import FusedLayer, Trait
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Refuse, attempt
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.probe import evidence
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.transforms.lm_head import Head, find_heads, selections_before, with_tokens_declared
from gqa_fuser.transforms.regions import (
    TokenRegion,
    can_resize,
    has_open_sizes,
    rows_mark,
)
from gqa_fuser.transforms.token_order import MovedSizes, TokenOrder, TokenRegionPass
from gqa_fuser.verification.scenarios import ScenarioSpec

_ANY_PADDING = ScenarioSpec("last token", ("11111", "11100", "00111", "10010"), ())
_RIGHT_PADDED = ScenarioSpec("last token", ("11111", "11100"), ())
_LARGEST_VALUE = 100  # whole numbers up to here are exact in any type


class LastTokenOrder(TokenOrder):
    """The region has the head, the rest of the last layer, and any layers at the end that read another's KV cache."""

    suffix = "/last"

    def __init__(self, facts: Facts, head: Head, builder: Builder) -> None:
        super().__init__(facts, head.scope, builder)
        self.head = head

    def required(self) -> dict[Node, list[Tensor]]:
        activations = [self.head.hidden, *(node.output for node in self.head.nodes)]
        return {node: [tensor for tensor in node.reads if tensor in activations] for node in self.head.nodes}

    def optional(self) -> dict[Node, list[Tensor]]:
        return {node: [node.required(0)] for node in self.scope.leaves() if self._is_a_kv_reader(node)}

    def _is_a_kv_reader(self, node: Node) -> bool:
        """True for a causal layer that attends to another's presents. It needs no token but the one it is asked for."""
        facts = self.facts
        entry = facts.fused.layers.get(node)
        form = entry.form if entry else None
        if (
            form is None
            or not form.borrowed
            or form.verbatim
            or form.static_shapes
            or not rows_mark(facts, node.output)
        ):
            return False
        signature = facts.signature
        bias = Gqa.read(node).attention_bias
        rows = signature.batch if signature.mask else 1
        return bias is None or (facts[bias].shape or ())[:3] == (rows, 1, signature.new)

    def excluded(self, region: TokenRegion) -> Iterable[Node]:
        """A dynamic quantizer is among them, since its scale comes from all tokens."""
        if not has_open_sizes(self.facts) or TokenRegion(self.required()).leaving != [self.head.results[0]]:
            return region.reads
        others = [node for node in region.reads if node.op != GQA]
        return [node for node in others if not can_resize(self.facts, region, node) or "DynamicQuantize" in node.op]

    def can_cross(self, region: TokenRegion, node: Node) -> bool:
        """Nothing but the logits can leave, since the other tokens are not computed."""
        entering = region.entering_at(node)
        return not region.leaving_at(node) and all(self.rows_axis(region, each) is not None for each in entering)

    def rows_axis(self, region: TokenRegion, tensor: Tensor) -> int | None:
        """If the tensor is [..., batch, new, ...] with its other axes of fixed sizes, the axis of the batch."""
        if rows_mark(self.facts, tensor):
            return 0
        signature = self.facts.signature
        dims = self.facts[tensor].shape or ()
        for axis in range(1, len(dims) - 1):
            rows = None if signature.batch == 1 else Place(axis, 1, signature.batch)
            has_them = region.marks.get(tensor) == Mark(Span.LATEST, rows, Place(axis + 1, 1, signature.new))
            are_fixed = all(isinstance(dim, int) for dim in (*dims[:axis], *dims[axis + 2 :]))
            if has_them and are_fixed and dims[axis : axis + 2] == (signature.batch, signature.new):
                return axis
        return None

    @functools.cached_property
    def _places_b1(self) -> str:
        places_b1 = self.inputs.last_token_b1
        return self.guarded(places_b1) if self.has_own_guard else places_b1

    def enter(self, tensor: Tensor) -> str:
        b = self.b
        axis = self.rows_axis(self.region, tensor) or 0
        dims = self.facts[tensor].dims
        if self.facts.signature.mask is None:
            return self.move(b.slice(tensor, -1, ENDLESS, axis=axis + 1))
        if axis == 0 and len(dims) == 3:
            return self.move(b.op("Gather", b.op("Flatten", tensor, axis=2), self._places_b1))
        rows = b.op("Reshape", tensor, [*dims[:axis], -1, *dims[axis + 2 :]])
        return self.move(b.op("Gather", rows, self._places_b1, axis=axis))

    def inner_name(self, tensor: Tensor, is_leaving: bool) -> str:
        return tensor.name if tensor is self.head.results[0] else super().inner_name(tensor, is_leaving)

    def leave(self, tensor: Tensor) -> None:
        """The logits keep their name. Any other reader of the head still has the original nodes, for all tokens."""

    def sizes_for(self, node: Node) -> Argument:
        before, after = (self.facts[each] for each in (node.required(0), node.output))
        constant = constant_shape(before.dims, after.dims) if node.op == "Reshape" else None
        if constant or not (self.facts.fusion and self.facts.fusion.static_shapes):
            first = self.region.entering[0]
            moved = MovedSizes(self.inputs, self.names[first], self.rows_axis(self.region, first) or 0)
            return constant or moved.shape(after.dims)
        # No size may be computed at run time, so this one is right for a single token only.
        before, after = before.given({NEW: 1}), after.given({NEW: 1})
        constant = constant_shape(before.dims, after.dims) if node.op == "Reshape" else None
        return constant or self.inputs.shape(after.dims)

    def copied(self, node: Node) -> list[NodeProto]:
        if node.op != GQA:
            return super().copied(node)
        self._write_kv_reader(node)
        return []

    def _write_kv_reader(self, layer: Node) -> None:
        """The layer runs as in a decode step whose token is in the cache already."""
        b, inputs = self.b, self.inputs
        entry = self.facts.fused.layers[layer]
        gqa = replace(Gqa.read(layer).with_inputs(layer.proto.input), query=self.names[layer.required(0)])
        if gqa.attention_bias and inputs.signature.mask:
            row_b1t = b.op("Gather", b.op("Flatten", gqa.attention_bias, axis=3), self._places_b1)
            gqa = replace(gqa, attention_bias=b.along("Unsqueeze", row_b1t, [1]))
        elif gqa.attention_bias:
            gqa = replace(gqa, attention_bias=b.slice(gqa.attention_bias, -1, ENDLESS, axis=2))
        if later_b := self._slots_after_the_last_token(entry):
            gqa = replace(gqa, seqlens_k=b.op("Sub", gqa.seqlens_k, inputs.as_int32(later_b)))
        output = self.names[layer.output]
        gqa.write(b, [output, *(b.name("unused_present") for _ in layer.outputs[1:])], layer.proto.name)
        traits = [trait for trait in entry.traits if trait is not Trait.COMPACT]  # one token needs no moving
        self.layers[entry] = replace(entry, output=output, traits=(*traits, Trait.ONE_TOKEN))

    def _slots_after_the_last_token(self, layer: FusedLayer) -> str | None:
        """For each row, how many of the slots that the layer's lengths count come after its last token."""
        b, inputs = self.b, self.inputs
        assert layer.form
        if inputs.signature.mask is None or (layer.form.padding == "right" and Trait.IGNORES_MASK not in layer.traits):
            return None
        if Trait.COMPACT in layer.traits:
            counts_b = inputs.row_sums(inputs.valid_bs)
            used_b = b.op("Where", b.op("Equal", counts_b, 0), 1, counts_b)
        else:
            used_b = b.op("Add", b.along("Squeeze", b.op("Sub", self._places_b1, inputs.row_starts_b1), [1]), 1)
        return b.op("Sub", inputs.size(inputs.signature.new), used_b)


class LastTokenPass(TokenRegionPass[LastTokenOrder]):
    name = "last_token"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.last_token_logits

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        self._logits = facts.signature.logits
        self.orders = []
        if (facts[self._logits].shape or ())[1:2] == (1,):
            _require_the_right_token(facts)
            return
        _require_a_known_mask(facts)
        try:
            heads = find_heads(facts, facts.signature.new)
        except Refuse as refuse:
            raise UsageError(
                f"--last-token-logits found no linear layer that computes '{self._logits.name}' from each token alone: "
                f"{refuse.found}. Leave the option out."
            ) from refuse
        self.orders = [LastTokenOrder(facts, head, self.builder()) for head in heads]

    def run(self) -> Decoder:
        """Calibration needs what the last layers and the head do to every token."""
        is_needed = self.orders and self.settings.is_lossy
        return replace(super().run(), all_tokens=self.decoder.analysis if is_needed else None)

    def finished(self, model: Model, moves: int) -> Model:
        one = TensorShapeProto.Dimension(dim_value=1)
        return with_tokens_declared(model, [order.head for order in self.orders], one).annotated(selections=moves)

    def check(self, rewritten: Decoder) -> None:
        """The new heads must have the old ones' nodes and weights, and get the right token. No weight is read."""
        evaluator = rewritten.evaluator
        try:
            for order, new in zip(self.orders, find_heads(rewritten.facts, 1) if self.orders else (), strict=True):
                if order.head.recipe != new.recipe:
                    raise _failure(evaluator, "is not a copy of the original")
                for tensor in order.region.entering:
                    axis = order.rows_axis(order.region, tensor) or 0
                    _check_selection(evaluator, new.scope, tensor.name, order.names[tensor], axis)
        except Refuse as refuse:
            raise _failure(evaluator, f"fails: {refuse.found}") from refuse

    def summary(self) -> tuple[str, ...]:
        lines = [f"'{self._logits.name}' is [batch, 1, vocabulary], for each row's last unpadded token"]
        layers = max((len(order.layers) for order in self.orders), default=0)
        if layers:
            lines.append(f"Only that token goes through the last layers, which borrow their cache: {layers} of them")
        return tuple(lines)


def _check_selection(evaluator: Evaluator, scope: Scope, source: str, selected: str, axis: int) -> None:
    """Runs one selection on random values. `axis` is that of the batch, and the tokens are on the next."""
    facts = evaluator.facts
    signature = facts.signature
    scenario = (_RIGHT_PADDED if facts.fusion and facts.fusion.static_shapes else _ANY_PADDING).fitted(
        signature.batch, signature.new, facts.past(scope), signature.front
    )
    step = (scenario if signature.mask else scenario.unpadded()).steps()[0].sized(signature, {})
    given, result = scope.lookup(source), scope.lookup(selected)
    if given is None or result is None:
        raise _failure(evaluator, "reads no selected token")
    values = np.random.default_rng(0).integers(0, _LARGEST_VALUE, step.shape(facts[given].dims))
    cut = evaluator.unaudited_cut(scope, [result], [given], Mode(faithful=True, widened=True))
    (found,) = evaluator.run(cut, step, {given: values})
    values_bs, found_b1 = (np.moveaxis(each, (axis, axis + 1), (0, 1)) for each in (values.astype(found.dtype), found))
    last_b = step.valid.cumsum(axis=1).argmax(axis=1)
    if not np.array_equal(found_b1, values_bs[np.arange(step.batch), last_b][:, None]):
        raise _failure(evaluator, "reads another token")


def _failure(evaluator: Evaluator, what: str) -> VerificationError:
    message = f"The head for the last token {what}. Nothing was written."
    evidence.offer(message, head=evaluator.last_run)
    return VerificationError(message)


def _require_the_right_token(facts: Facts) -> None:
    """Logits of one token have to be chosen by the mask, since an exporter takes the last slot, padded or not."""
    signature = facts.signature
    if signature.mask is None or signature.new == 1:
        return
    with attempt("to find the head of the one token"):
        selections = [node for head in find_heads(facts, 1) for node in selections_before(facts, head.hidden)]
        if selections and all(
            node.op == "Gather" and signature.mask in facts.reads(node.required(1)) for node in selections
        ):
            return
    raise UsageError(
        f"'{signature.logits.name}' has one token already, which is not chosen by the mask, so --last-token-logits "
        "cannot make it each row's last unpadded token. Leave the option out, or export with the logits of all tokens."
    )


def _require_a_known_mask(facts: Facts) -> None:
    """Without a mask the last token is the last slot. That is wrong if the caller pads, and says so in some input."""
    signature = facts.signature
    for mask in signature.masks:
        has_other_columns = mask.input is not signature.mask or mask.keys != signature.total
        if mask.input in signature.scored and has_other_columns and signature.new != 1:
            raise UsageError(
                f"--last-token-logits has to know where the padding is, and '{mask.input.name}' does not have just "
                "one entry for each past and each new token. Leave that option out."
            )
    if signature.mask or signature.tokens is None:
        return
    for tensor, role in signature.roles.items():
        shape = facts[tensor].shape or ()
        could_be_positions = signature.caches and shape[1:] == (signature.new,)
        if role in (Role.UNUSED, Role.UNKNOWN) and len(shape) == 2 and not could_be_positions:
            raise UsageError(
                f"--last-token-logits has to know where the padding is, and the graph does not show what "
                f"'{tensor.name}' is for. If it is the mask, pass --role {tensor.name}=mask."
            )
