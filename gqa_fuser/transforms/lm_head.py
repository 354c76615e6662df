"""The language-model head: the nodes from the last hidden state to the logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorShapeProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.analysis.tokenwise import varies_by_token
from gqa_fuser.graph.index import Node, Scope, Tensor, in_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import graphs_in

_LINEAR = {"MatMul", "MatMulInteger", MS + "MatMulNBits", MS + "FusedMatMul"}
_ELEMENTWISE = {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh"}


@dataclass(frozen=True)
class Head:
    """The nodes, in order, from the last hidden state to the logits. They treat each token alone."""

    hidden: Tensor
    nodes: tuple[Node, ...]
    results: tuple[Tensor, ...]  # the logits, and what they become as outputs of If nodes

    @property
    def scope(self) -> Scope:
        return self.nodes[-1].scope

    @property
    def recipe(self) -> list[object]:
        """Its operators, attributes and weights. Two heads with equal recipes compute the same."""
        inner = {self.hidden, *(node.output for node in self.nodes)}
        recipe: list[object] = []
        for node in self.nodes:
            weights = [None if tensor in inner else tensor.name for tensor in node.reads]
            recipe.append((node.op, node.attribute_key(), weights))
        return recipe


def find_heads(facts: Facts, tokens: Size) -> list[Head]:
    """The head of each branch that computes the logits for that many tokens."""
    return [_head(facts, results, tokens) for results in _by_branch((facts.signature.logits,))]


def _by_branch(results: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    logits = results[0]
    if logits.consumers:
        raise Refuse(Code.NO_MATCH, f"'{logits.consumers[0].label}' reads the logits of every token too")
    node = logits.producer
    if node is None or node.op != "If":
        return [results]
    position = node.outputs.index(logits)
    return [each for body in node.bodies.values() for each in _by_branch((body.outputs[position], *results))]


def _head(facts: Facts, results: tuple[Tensor, ...], tokens: Size) -> Head:
    tensor = results[0]
    nodes: list[Node] = []
    while not nodes or nodes[-1].op not in _LINEAR:
        _require_by_token(facts, tensor, tokens)
        node = tensor.producer
        if node and node.op == MS + "DynamicQuantizeMatMul":
            raise Refuse(Code.NO_MATCH, f"'{node.label}' takes its scale from all tokens")
        if node is None or node.scope is not results[0].scope or node.op not in _ELEMENTWISE | _LINEAR:
            raise Refuse(Code.NO_MATCH, f"'{tensor.name}' does not come from a product, a bias or a softcap")
        if integer_product := _integer_product(facts, node, tokens):
            nodes += integer_product
            tensor = nodes[-1].required(0)
            break
        _require_constants_alike_for_all_tokens(facts, node)
        nodes.append(node)
        tensor = _activation(facts, node)
    _require_by_token(facts, tensor, tokens)
    return Head(tensor, tuple(in_order(nodes)), results)


def _integer_product(facts: Facts, scaling: Node, tokens: Size) -> list[Node]:
    """The nodes, last first, of quantize(x / m) @ weight * m with m = max(abs(x)). Empty if `scaling` ends no such."""
    product = _first_inputs(scaling, ("Mul", MS + "MatMulIntegerToFloat", "QuantizeLinear", "Div"))
    largest = _first_inputs(scaling.required(1).producer, ("ReduceMax", "Abs")) if product else []
    if not largest or product[-1].inputs != (largest[-1].required(0), largest[0].output):
        return []
    if any(facts.data_inputs(node) != [node.required(0)] for node in (*product[1:-1], *largest)):
        return []
    nodes = [*product, *largest]
    for node in nodes:
        _require_by_token(facts, node.output, tokens)
        _require_constants_alike_for_all_tokens(facts, node)
    return nodes if all(node.scope is scaling.scope for node in nodes) else []


def _first_inputs(node: Node | None, ops: Sequence[str]) -> list[Node]:
    """The node, the producer of its first input and so on, if they have these operators. Otherwise none."""
    chain = []
    for op in ops:
        if node is None or node.op != op:
            return []
        chain.append(node)
        node = node.required(0).producer
    return chain


def _require_by_token(facts: Facts, tensor: Tensor, tokens: Size) -> None:
    if (facts[tensor].shape or ())[:-1] != (facts.signature.batch, tokens):
        raise Refuse(Code.NO_MATCH, f"'{tensor.name}' is not [batch, tokens, channels]")


def _require_constants_alike_for_all_tokens(facts: Facts, node: Node) -> None:
    for tensor in set(node.reads) - set(facts.data_inputs(node)):
        shape = facts[tensor].shape
        if shape is None or (node.op in _ELEMENTWISE and any(dim != 1 for dim in shape[:-1])):
            raise Refuse(Code.NO_MATCH, f"'{tensor.name}' may differ from token to token")


def _activation(facts: Facts, node: Node) -> Tensor:
    """A dynamic quantizer's scale comes from all tokens. It stays where it is, and the head starts after it."""
    wide = {tensor for tensor in facts.data_inputs(node) if facts[tensor].shape not in ((), (1,))}
    if len(wide) != 1:
        raise Refuse(Code.NO_MATCH, f"'{node.label}' combines several activations")
    return wide.pop()


def selections_before(facts: Facts, hidden: Tensor) -> list[Node]:
    """The nodes before a tensor of one token that take that token from tensors of all tokens."""

    def inputs(node: Node) -> list[Tensor]:
        return node.reads[:1] if node.op == GQA else facts.data_inputs(node)

    def selects(node: Node) -> bool:
        return any(varies_by_token(facts, tensor) for tensor in inputs(node))

    def earlier(node: Node) -> list[Node | None]:
        return [] if selects(node) else [tensor.producer for tensor in inputs(node)]

    return [node for node in reachable(filter(None, [hidden.producer]), earlier) if selects(node)]


def with_tokens_declared(model: Model, heads: Sequence[Head], tokens: TensorShapeProto.Dimension) -> Model:
    """Edits a new model so that the logits of these heads are declared with that number of tokens."""
    names = {tensor.name for head in heads for tensor in head.results}
    for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)):
        for value in (*graph.output, *graph.value_info):
            dims = value.type.tensor_type.shape.dim
            if value.name in names and len(dims) > 1:
                dims[1].CopyFrom(tokens)
    return model
