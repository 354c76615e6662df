"""The inputs and outputs that may become half: a graph's own states, and a decoder's logits.

Whatever goes to or comes from another graph stays float32, so graphs of different precisions can be used together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.main_output import find_main_output
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import LOOKUPS, MOVES, MS, PRODUCTS
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.runtime.attention_ops import ATTENTION, is_attention_op
from gqa_fuser.verification.generator import is_fused_causally


@dataclass(frozen=True)
class Interface:
    """The tensors of each set have one type, as the programs that feed a cache expect."""

    caches: frozenset[Tensor]  # the pasts and presents of self-attention
    cross_caches: frozenset[Tensor]  # those of cross attention, if the graph takes back what it gives
    recurrent: frozenset[Tensor]
    logits: frozenset[Tensor]


def find_interface(facts: Facts, exact: Facts) -> Interface:
    """`exact` is the same graph before any lossy pass, in which the head is still a plain product."""
    signature = facts.signature

    def floats(*tensors: Tensor | None) -> frozenset[Tensor]:
        return frozenset(tensor for tensor in tensors if tensor and facts[tensor].dtype == TensorProto.FLOAT)

    def ends(*kinds: StateKind) -> list[Tensor | None]:
        return [tensor for state in signature.of_kind(*kinds) for tensor in (state.input, state.output)]

    taken = {signature.logits, *ends(*StateKind)}
    presents = [output for output in facts.index.main.outputs if output not in taken and _is_present(facts, output)]
    own = [each for each in presents if any(signature.tokens in facts.reads(source) for source in sources_of(each))]
    cross = [each for each in presents if each not in own]
    takes_them_back = bool(cross) and len(cross) == len(signature.of_kind(StateKind.CROSS))
    caches = floats(*ends(*set(StateKind) - {StateKind.CROSS, StateKind.RECURRENT}), *own)
    return Interface(
        caches=caches,
        cross_caches=floats(*ends(StateKind.CROSS), *cross) if takes_them_back else frozenset(),
        recurrent=floats(*ends(StateKind.RECURRENT)),
        logits=floats(signature.logits if _gives_logits(exact, bool(caches or signature.states)) else None),
    )


def _gives_logits(facts: Facts, has_states: bool) -> bool:
    """True if the main output scores the next token. Loops take that in any type, and other pipelines only float32."""
    main = find_main_output(facts.index, Flow(facts.index), [state.output for state in facts.signature.states])
    lookups = [node for node in facts.index.nodes() if node.op in LOOKUPS and facts.is_data(node.output)]
    tables = [facts[node.required(0)].shape or () for node in lookups if not facts.is_data(node.required(0))]
    has_vocabulary = any(len(dims) == 2 and dims[1] != dims[0] == main.width for dims in tables)
    return main.head is not None and (has_states or (has_vocabulary and is_fused_causally(facts)))


def _is_present(facts: Facts, output: Tensor) -> bool:
    """True if the output holds keys or values that the graph attends to, as those of a graph for the prompt do."""
    sources = [source for source in sources_of(output) if source.producer and facts.is_data(source)]
    return any(_is_given_by_attention(source) or _is_attended_to(facts, source) for source in sources)


def sources_of(tensor: Tensor) -> list[Tensor]:
    """The tensors whose values are copied into this one, in any branch."""
    return [each for each in reachable([tensor], _copied_from) if not _copied_from(each)]


def _copied_from(tensor: Tensor) -> list[Tensor]:
    node = tensor.producer
    if node and node.op == "If":
        return [body.outputs[node.outputs.index(tensor)] for body in node.bodies.values()]
    if node and node.op in MOVES:
        return node.reads if node.op == "Concat" else node.reads[:1]
    return []


def _is_given_by_attention(tensor: Tensor) -> bool:
    node = tensor.producer
    return node is not None and is_attention_op(node) and tensor in node.outputs[1:3]


def _is_attended_to(facts: Facts, source: Tensor) -> bool:
    def moved(tensor: Tensor) -> Iterator[Tensor | None]:
        for node in tensor.consumers:
            only_scales = node.op in ("Mul", "Div") and facts.data_inputs(node) == [tensor]
            if tensor in node.value_reads and (node.op in MOVES or only_scales):
                yield from node.outputs

    def attends(node: Node, tensor: Tensor) -> bool:
        if node.op in ATTENTION:
            return any(node.input(slot) is tensor for slot in ATTENTION[node.op].keys)
        is_product = node.op in PRODUCTS or node.op == MS + "FusedMatMul"
        return is_product and node.input(1) is tensor and facts.is_data(node.required(0))

    return any(attends(node, tensor) for tensor in reachable([source], moved) for node in tensor.consumers)
