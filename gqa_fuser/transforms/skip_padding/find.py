"""The nodes that can do without the padding: they treat each token alone, and nothing needs their padded tokens."""

from __future__ import annotations

from collections.abc import Iterable

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import product
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import Mark, find_leaks
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import GQA, MATRIX_PRODUCTS, MS, ROTARY
from gqa_fuser.lift.padding_leaks import ProbedMasking
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.transforms.regions import (
    Region,
    by_token,
    has_movable_edge,
    is_embedding,
    is_idle_start,
    results_of,
    rows_mark,
)
from gqa_fuser.transforms.resizing import can_resize

_COSTLY = MATRIX_PRODUCTS | {MS + "MoE", MS + "QMoE"}


def products_in(facts: Facts, nodes: Iterable[Node]) -> list[Node]:
    """Those that apply weights to the tokens."""
    costly = [node for node in nodes if node.op in _COSTLY and facts.data_inputs(node)]
    return [
        node
        for node in costly
        if node.op not in MATRIX_PRODUCTS or any(not facts.reads(each) for each in node.reads[:2])
    ]


def find_regions(facts: Facts, scopes: list[Scope]) -> tuple[dict[Scope, Region], list[str]]:
    """And why some products are not in them."""
    regions = {scope: by_token(facts, scope.leaves()) for scope in scopes}
    sources: dict[Tensor, Mark] = {}
    for region in regions.values():
        region.drop(node for node in region.reads if not can_resize(facts, region, node) or is_embedding(facts, node))
        region.drop(node for node in region.reads if _limits_the_tokens(facts, node))
        results = [tensor for node in region.reads for tensor in results_of(node)]
        sources |= {
            tensor: mark for tensor in results if (mark := region.marks.get(tensor) or rows_mark(facts, tensor))
        }
    leaks = find_leaks(facts, _Masking(Evaluator(facts)), sources, facts.index.used())
    reasons = []
    for region in regions.values():
        reasons += [leaks[node.output] for node in products_in(facts, region.reads) if node.output in leaks]
        region.drop(node for node in region.reads if not leaks.keys().isdisjoint(results_of(node)))
        _trim(facts, region)
    return {scope: region for scope, region in regions.items() if region.reads}, reasons


def _limits_the_tokens(facts: Facts, node: Node) -> bool:
    """RotaryEmbedding takes no sequence that is longer than its table, and here the whole batch is one sequence."""
    if node.op not in ROTARY:
        return False
    table = facts[node.required(2)].shape or ()
    return table[:1] != (product((facts.signature.batch, facts.signature.new)),)


def _trim(facts: Facts, region: Region) -> None:
    """To what can be moved, and is joined to a product."""
    while unfit := [node for node in region.reads if not has_movable_edge(facts, region, node)]:
        region.drop(unfit)
    products = set(products_in(facts, region.reads))
    for node in list(region.reads):
        if node not in products and is_idle_start(facts, region, node):
            region.drop([node])
    joined = set(products)
    pending = list(products)
    while pending:
        node = pending.pop()
        earlier = {
            tensor.producer for tensor in region.reads[node] if tensor.producer and tensor.producer in region.reads
        }
        others = earlier.union(*map(region.readers_within, results_of(node))) - joined
        joined |= others
        pending += others
    region.drop(region.reads.keys() - joined)


class _Masking(ProbedMasking):
    """For a model whose layers are fused. The record says which of them hide the padding."""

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
        """What a token that sees no key gets in place of a layer's result has the padding's values too."""
        reshapes = [each.producer for each in node.reads if each.producer and each.producer.op == "Reshape"]
        layers = [reshape.required(0).producer for reshape in reshapes]
        if node.op == "Where" and any(layer and layer.op == GQA for layer in layers):
            return False
        return super().is_at_padding(node, tensor, truth, mark, dims)
