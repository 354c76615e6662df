"""A model's nodes, as the operator table takes them."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import AttributeProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.runtime.operators import Use, computing_type, has_limits

_MATMUL_N_BITS = MS + "MatMulNBits"
_DEFAULT_BITS = 4


@dataclass
class Usage:
    """Nodes that the table cannot tell apart."""

    use: Use
    nodes: list[Node] = field(default_factory=list)


def usages(facts: Facts) -> list[Usage]:
    """Of every node, in branches and in the model's functions too."""
    found: dict[object, Usage] = {}
    opset = facts.index.model.opset
    for node in own_nodes(facts):
        inputs = tuple([facts[each].dtype if each else 0 for each in node.inputs])
        outputs = tuple([facts[each].dtype if each else 0 for each in node.outputs])
        attributes = _attributes(node) if has_limits(node.op) else {}
        key = node.op, inputs, outputs, *attributes.items()
        if key not in found:
            slots = {f"i{at}": dtype for at, dtype in enumerate(inputs) if dtype}
            slots |= {f"o{at}": dtype for at, dtype in enumerate(outputs) if dtype}
            found[key] = Usage(Use(node.op, opset, computing_type(slots.values()), slots, attributes))
        found[key].nodes.append(node)
    return list(found.values())


def own_nodes(facts: Facts) -> list[Node]:
    return [node for scope in facts.index.main.walk() for node in scope.originals()]


def _attributes(node: Node) -> dict[str, object]:
    """Its integers and texts, and what else a limit can depend on."""
    found: dict[str, object] = {}
    for attribute in node.proto.attribute[:]:
        if attribute.type == AttributeProto.INT:
            found[attribute.name] = attribute.i
        elif attribute.type == AttributeProto.STRING:
            found[attribute.name] = attribute.s.decode(errors="replace")
    if node.op == _MATMUL_N_BITS:
        found.setdefault("bits", _DEFAULT_BITS)
        found["padded"] = int(node.get("K", 0) % (node.get("block_size") or 1) != 0)
    if node.op == "Pow":
        found["in_rms_norm"] = int(_starts_rms_norm(node))
    if node.op == "LayerNormalization":
        found["after_add"] = int(_comes_from(node, "Add"))
    return found


def _comes_from(node: Node, op: str) -> bool:
    producer = node.required(0).producer
    return producer is not None and producer.op == op


def _starts_rms_norm(power: Node) -> bool:
    """True if the mean of its result is taken, and its base is not a difference, as it is in a LayerNorm."""
    return any(each.op == "ReduceMean" for each in power.output.consumers) and not _comes_from(power, "Sub")


def on_device(facts: Facts) -> set[Node]:
    """The nodes that read a tensor which is in a GPU's memory at each step.

    The others compute from constants and shapes alone. onnxruntime folds those, or runs them on the host.
    """
    tensors: set[Tensor] = {tensor for scope in facts.index.main.walk() for tensor in scope.inputs}
    nodes = set()
    for node in own_nodes(facts):
        if not tensors.isdisjoint(node.reads):
            nodes.add(node)
        if not tensors.isdisjoint(node.value_reads):
            tensors.update(filter(None, node.outputs))
    return nodes
