"""Which of a model's operators are standard, and what it has to declare for the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import onnx
from onnx import NodeProto, helper, inliner

from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in

_DEFAULT_DOMAINS = ("", "ai.onnx")
_STANDARD_DOMAINS = ("ai.onnx.ml",)  # beside the default one


def is_standard(node: NodeProto, opset: int) -> bool:
    """True if ONNX defines the node's operator.

    The domain does not show that, since onnxruntime has some operators of its own in the default one.
    """
    if node.domain in _DEFAULT_DOMAINS:
        return bool(onnx.defs.has(node.op_type, opset))
    return node.domain in _STANDARD_DOMAINS


def non_standard(model: Model) -> dict[str, int]:
    """The number of nodes of each operator that ONNX does not define, the most frequent first.

    Calls of local functions do not count.
    """
    functions = {(function.domain, function.name) for function in model.proto.functions}
    nodes = [node for node in _nodes(model.proto) if (node.domain, node.op_type) not in functions]
    others = [node for node in nodes if not is_standard(node, model.opset)]
    return dict(Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in others).most_common())


def opened(model: Model) -> Model:
    """The same model with its functions inlined, and each operator in the domain where onnxruntime has it."""
    model = replace(model, proto=inliner.inline_local_functions(model.proto)) if model.proto.functions else model.copy()
    for node in _nodes(model.proto):
        if (node.domain, node.op_type) == ("com.microsoft", "SimplifiedLayerNormalization"):
            node.domain = ""
    return model


def declare_opsets(model: onnx.ModelProto, opset: int) -> None:
    """Import the default domain at this version, and only those others that a node uses."""
    used = {node.domain for node in _nodes(model)} - set(_DEFAULT_DOMAINS)
    others = [helper.make_opsetid(each.domain, each.version) for each in model.opset_import if each.domain in used]
    default = helper.make_opsetid("", opset)
    del model.opset_import[:]
    model.opset_import.extend([default, *others])
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([default], ignore_unknown=True))


def _nodes(model: onnx.ModelProto) -> Iterator[NodeProto]:
    for holder in (model.graph, *model.functions):
        yield from holder.node
        for graph in graphs_in(holder.node):
            yield from graph.node
