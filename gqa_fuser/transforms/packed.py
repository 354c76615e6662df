"""`--skip-padding`: between the attention layers, the unpadded tokens of all rows are packed into one sequence.

This is the varlen layout of other runtimes. One GatherND drops the padding of [batch, tokens, ...], or puts it back.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import product
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import Mark, find_leaks, varies_by_token
from gqa_fuser.decompositions.decompose import require_editable
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.emit.reordering import constant_shape
from gqa_fuser.errors import UsageError, VerificationError
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA, MATRIX_PRODUCTS, MS, ROTARY
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lift.padding_leaks import ProbedMasking
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.report import FuseReport
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.transforms.regions import (
    TokenRegion,
    can_resize,
    has_open_sizes,
    is_idle_start,
    operands_of,
    results_of,
    rows_mark,
)
from gqa_fuser.transforms.token_order import MovedSizes, TokenOrder, TokenRegionPass

_COSTLY = MATRIX_PRODUCTS | {MS + "MoE", MS + "QMoE"}


def _products_in(facts: Facts, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that apply weights to the tokens."""
    costly = [node for node in nodes if node.op in _COSTLY and facts.data_inputs(node)]
    return [
        node
        for node in costly
        if node.op not in MATRIX_PRODUCTS or any(not facts.reads(each) for each in node.reads[:2])
    ]


class PackedOrder(TokenOrder):
    """The kept tokens are [1, n, ...]. A row with no token keeps its first slot, so that n is never 0.

    Padding that is put back is a copy of a token of its own row. A layer for compacted tokens that the region surrounds
    gets them compacted by those same moves.
    """

    suffix = "/packed"
    leak: str | None = None  # why some product has to run on the padding too

    def excluded(self, region: TokenRegion) -> Iterable[Node]:
        facts = self.facts
        fixed = {node for node in region.reads if not can_resize(facts, region, node) or _limits_tokens(facts, node)}
        others = [node for node in region.reads if node not in fixed]
        results = [tensor for node in others for tensor in results_of(node)]
        sources = {each: mark for each in results if (mark := region.marks.get(each) or rows_mark(facts, each))}
        leaks = find_leaks(facts, _Masking(Evaluator(facts)), sources, facts.index.used()) if sources else {}
        self.leak = next((leaks[node.output] for node in _products_in(facts, others) if node.output in leaks), None)
        return [*fixed, *(node for node in others if not leaks.keys().isdisjoint(results_of(node)))]

    def trimmed(self, region: TokenRegion) -> TokenRegion:
        """Keeps the products, and the nodes that are joined to one."""
        products = set(_products_in(self.facts, region.reads))
        for node in list(region.reads):
            if node not in products and is_idle_start(self.facts, region, node):
                region.drop([node])

        def neighbours(node: Node) -> list[Node | None]:
            earlier = [tensor.producer for tensor in region.reads[node] if tensor.producer in region.reads]
            return [*earlier, *(reader for tensor in results_of(node) for reader in region.readers_within(tensor))]

        region.drop(region.reads.keys() - set(reachable(products, neighbours)))
        return region

    @functools.cached_property
    def _surrounded(self) -> dict[Tensor, Node]:
        """By their outputs, the layers for compacted tokens that only the region feeds and reads."""
        region = self.region
        return {
            layer.output: layer
            for layer in self.scope.leaves()
            if self.facts.fused.has(layer, Trait.COMPACT)
            and all(tensor.producer in region.reads for tensor in operands_of(self.facts, layer))
            and not (layer.output.is_output or any(region.readers_outside(layer.output)))
        }

    def enter(self, tensor: Tensor) -> str:
        layer = self._surrounded.get(tensor)
        return self.move(self.b.op("GatherND", tensor, self.dropping_1n2(compact=layer is not None)))

    def leave(self, tensor: Tensor) -> None:
        readers = self.region.readers_outside(tensor)
        if tensor.is_output or any(node.output not in self._surrounded for node in readers):
            self.b.node("GatherND", [self.names[tensor], self.restoring_bs2(compact=False)], [self.move(tensor.name)])
        else:
            self.release(tensor)

    def finish(self) -> None:
        for layer in self._surrounded.values():
            self._feed(layer)

    def _feed(self, layer: Node) -> None:
        """Nothing reads the layer's padded tokens now, so the kernel is told each row's length wherever it can be."""
        b, inputs = self.b, self.inputs
        operands = operands_of(self.facts, layer)
        names = list(layer.proto.input)
        for position, tensor in enumerate(layer.inputs[:3]):
            if tensor in operands:
                names[position] = self.move(b.op("GatherND", self.names[tensor], self.restoring_bs2(compact=True)))
        gqa = Gqa.read(layer).with_inputs(names)
        new = inputs.size(inputs.signature.new)
        padding_b = b.op("Sub", new, self.counts_b)
        if gqa.query_seqlens:
            gqa = replace(gqa, query_seqlens=self.move(b.op("Sub", gqa.query_seqlens, inputs.as_int32(padding_b))))
        else:  # after a past, the kernel takes the new tokens to be each row's last
            padding_b = b.op("Where", b.op("Greater", inputs.width, new), 0, padding_b)
        gqa = replace(gqa, seqlens_k=self.move(b.op("Sub", gqa.seqlens_k, inputs.as_int32(padding_b))))
        gqa.write(b, layer.proto.output, layer.proto.name)
        entry = self.facts.fused.layers[layer]
        self.layers[entry] = replace(entry, traits=(*entry.traits, Trait.PACKED))

    def sizes_for(self, node: Node) -> Argument:
        dims = self.facts[node.output].dims
        constant = constant_shape(self.facts[node.required(0)].dims, dims) if node.op == "Reshape" else None
        return constant or self._sizes.shape(dims)

    @functools.cached_property
    def _sizes(self) -> StepInputs:
        return MovedSizes(
            self.inputs, self.move(self.b.op("GatherND", self._kept_bs, self.dropping_1n2(compact=False)))
        )

    @functools.cached_property
    def _kept_bs(self) -> str:
        b, inputs = self.b, self.inputs
        shape = inputs.shape([inputs.signature.batch, inputs.signature.new])
        valid_bs = b.op("Expand", self.guarded(inputs.valid_bs), shape)
        is_empty_b1 = inputs.ones(b.op("Equal", b.along("ReduceSum", valid_bs, [1], keepdims=1), 0))
        return b.op("Add", valid_bs, b.op("Mul", is_empty_b1, inputs.ones(b.op("Equal", inputs.counter_s, 0))))

    @property
    def counts_b(self) -> str:
        return self.inputs.row_sums(self._kept_bs)

    def dropping_1n2(self, compact: bool) -> str:
        """The indices that drop the padding. With `compact`, each row has its tokens at its front already."""
        b = self.b
        kept_bs = self._kept_bs
        if compact:
            kept_bs = self.inputs.ones(b.op("Less", self.inputs.counter_s, b.along("Unsqueeze", self.counts_b, [1])))
        return b.along("Unsqueeze", b.op("Transpose", b.op("NonZero", kept_bs), perm=[1, 0]), [0])

    def restoring_bs2(self, compact: bool) -> str:
        """The indices that put the padding back. With `compact`, it goes to the end of each row."""
        b = self.b
        if compact:
            last_b1 = b.along("Unsqueeze", b.op("Sub", self.counts_b, 1), [1])
            counter_s = self.inputs.counter_s
            within_bs = b.op("Where", b.op("Less", counter_s, last_b1), counter_s, last_b1)
        else:
            seen_bs = b.op("CumSum", self._kept_bs, 1)
            within_bs = b.op("Where", b.op("Equal", seen_bs, 0), 0, b.op("Sub", seen_bs, 1))
        starts_b = b.op("Sub", b.op("CumSum", self.counts_b, 0), self.counts_b)
        places_bs = b.op("Add", b.along("Unsqueeze", starts_b, [1]), within_bs)
        return b.op("Mul", b.along("Unsqueeze", places_bs, [2]), [0, 1])


def _limits_tokens(facts: Facts, node: Node) -> bool:
    """RotaryEmbedding takes no sequence that is longer than its table, and here the whole batch is one sequence."""
    if node.op not in ROTARY:
        return False
    table = facts[node.required(2)].shape or ()
    return table[:1] != (product((facts.signature.batch, facts.signature.new)),)


class _Masking(ProbedMasking):
    """The masks of a model whose layers are fused. Their annotations say which of them hide the padding."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator, [])

    def hides_keys(self, layer: Node) -> bool:
        entry = self._facts.fused.layers.get(layer)
        if entry is None or entry.form is None or not {Trait.IGNORES_MASK, Trait.STATIC}.isdisjoint(entry.traits):
            return False
        if not entry.form.verbatim:
            return True
        bias = Gqa.read(layer).attention_bias
        return bias is not None and self.bias_hides(layer.scope, bias)

    def is_at_padding(self, node: Node, tensor: Tensor, truth: bool, mark: Mark, dims: Shape) -> bool:
        """A token that sees no key gets the mean of all values in place of a layer's result, padded ones included."""
        reshapes = [each.producer for each in node.reads if each.producer and each.producer.op == "Reshape"]
        layers = [reshape.required(0).producer for reshape in reshapes]
        if node.op == "Where" and any(layer and layer.op == GQA for layer in layers):
            return False
        return super().is_at_padding(node, tensor, truth, mark, dims)


class SkipPaddingPass(TokenRegionPass[PackedOrder]):
    name = "skip_padding"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.skip_padding

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        self.orders = []
        self._leak = None
        if (
            facts.signature.new == 1
        ):  # a graph for later steps has no padding to skip, and still needs its partner's form
            return
        _require_a_padding_mask(facts)
        orders = [PackedOrder(facts, scope, self.builder()) for scope in facts.index.main.walk() if _is_editable(scope)]
        self.orders = [order for order in orders if order.region.reads]
        self._leak = next((order.leak for order in orders if order.leak), None)
        if not self.orders:
            reason = self._leak or "no weights are proven to be applied to each token alone"
            raise UsageError(f"--skip-padding finds nothing that can do without the padding: {reason}. Leave it out.")

    def finished(self, model: Model, moves: int) -> Model:
        return model.annotated(skips=moves)

    def check(self, rewritten: Decoder) -> None:
        """Checks the indices alone. What runs between the moves is for the comparison of the whole model."""
        for order, scope, any_steps in self.evaluators(rewritten):
            evaluator = any_steps.for_guarded()
            steps = [step for step in evaluator.padded_steps() if not step.past or step.valid[:, -1].all()]
            for compact in (False, True):
                names = (order.dropping_1n2(compact), order.restoring_bs2(compact))
                if all(name in scope.tensors for name in names):
                    cut = evaluator.unaudited_cut(scope, [scope.tensors[name] for name in names])
                    if not all(_keeps_the_tokens(step, compact, *evaluator.run(cut, step)) for step in steps):
                        raise VerificationError("The wrong tokens are skipped. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        if not self.orders:
            return ("The graph takes one token a step, so it has no padding to skip",)
        facts = self.decoder.facts
        skipping = sum(len(_products_in(facts, order.region.reads)) for order in self.orders)
        products = [node for node in _products_in(facts, facts.index.nodes()) if varies_by_token(facts, node.output)]
        return (f"{skipping} of {len(products)} products with weights run on the unpadded tokens only",)

    def report(self, report: FuseReport) -> FuseReport:
        warnings = [f"Some products still run on the padding: {self._leak}."] if self._leak else []
        return replace(super().report(report), warnings=(*report.warnings, *warnings))


def _require_a_padding_mask(facts: Facts) -> None:
    signature = facts.signature
    if signature.mask is None or facts[signature.mask].shape != (signature.batch, signature.total):
        raise UsageError("--skip-padding needs a mask with one entry for each past and each new token. Leave it out.")
    if not has_open_sizes(facts):
        raise UsageError("--skip-padding needs a model that takes any number of rows and tokens. Leave it out.")


def _is_editable(scope: Scope) -> bool:
    with attempt("to skip the padding in a subgraph") as outcome:
        require_editable(scope)
    return outcome.refused is None


def _keeps_the_tokens(step: Step, compact: bool, dropping_1n2: Array, restoring_bs2: Array) -> bool:
    """True if just the unpadded tokens are kept, and each comes back to its place."""
    counts_b1 = step.valid.sum(axis=1, keepdims=True)
    valid_bs = np.arange(step.new) < counts_b1 if compact else step.valid
    places_bs2 = dropping_1n2[restoring_bs2[..., 0], restoring_bs2[..., 1]]
    is_complete = dropping_1n2.shape[1] == np.maximum(counts_b1, 1).sum()
    return bool(is_complete) and np.array_equal(places_bs2[valid_bs], np.argwhere(valid_bs))
