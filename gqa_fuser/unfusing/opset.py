"""Raise a model's opset: write anew each node whose operator changed its form or a default on the way.

onnx's converter wants a whole model of standard operators, and drops metadata. Every other change between the oldest
opset that can be edited and the newest here adds types, or inputs and attributes whose defaults keep the meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.build import OLDEST_OPSET, Argument, Builder
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.runtime import session

NEWEST_OPSET = 26
_SPLIT_COUNTS_SINCE = 18

Rule = Callable[[Builder, Facts, Node], None]


def checked_opset(opset: int | None) -> int | None:
    """Checks the --opset option, as far as that can be done before any model is read."""
    if opset is None:
        return None
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UsageError(f"--opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}.")
    try:
        session.require_loadable(0, opset)
    except InputError as error:
        raise UsageError(
            f"The installed onnxruntime cannot load opset {opset}. Upgrade it, or lower --opset."
        ) from error
    return int(opset)


def require_raisable(model: Model, opset: int) -> None:
    if opset == model.opset:
        return
    if opset < model.opset:
        raise UsageError(f"The model has opset {model.opset}, which --opset {opset} cannot lower. Leave it out.")
    if model.opset < OLDEST_OPSET:
        raise UsageError(f"--opset needs a model of opset {OLDEST_OPSET} or later, and this has {model.opset}.")
    for function in model.proto.functions:
        raise UsageError(f"The function {function.name} has an opset of its own, which --opset cannot raise.")


def raise_node(b: Builder, facts: Facts, node: Node) -> None:
    """Add nodes of the builder's opset that take the place of this one, if it would no longer be right."""
    for since, rule in _CHANGES.get(node.op, ()):
        if facts.index.model.opset < since <= b.opset:
            rule(b, facts, node)
            return


def _rewrite(b: Builder, node: Node, inputs: Sequence[Argument], without: str = "", **changes: Any) -> None:
    attributes = {each.name: node.get(each.name) for each in node.proto.attribute if each.name != without}
    b.node(node.op, inputs, node.proto.output, node.proto.name, **attributes | changes)


def _axes_as_input(b: Builder, facts: Facts, node: Node) -> None:
    _rewrite(b, node, [node.input(0), node.get("axes") or None], without="axes")


def _split(b: Builder, facts: Facts, node: Node) -> None:
    """Raises a Split, whose sizes became an input, and whose equal parts later had to be counted."""
    sizes = node.input(1) or node.get("split") or None
    counts = {"num_outputs": len(node.outputs)} if sizes is None and b.opset >= _SPLIT_COUNTS_SINCE else {}
    _rewrite(b, node, [node.input(0), sizes], without="split", **counts)


def _over_one_axis(b: Builder, facts: Facts, node: Node) -> None:
    """Raises a Softmax or its like, which used to take all the axes from `axis` on as one."""
    x = node.required(0)
    if node.get("axis", 1) not in (-1, len(facts[x].shape or ()) - 1):
        _refuse(b, facts, node)
    _rewrite(b, node, [x], axis=-1)


def _batch_norm(b: Builder, facts: Facts, node: Node) -> None:
    if any(node.outputs[1:]):  # those of training
        _refuse(b, facts, node)


def _resize(b: Builder, facts: Facts, node: Node) -> None:
    if node.get("coordinate_transformation_mode") == b"tf_half_pixel_for_nn":
        _refuse(b, facts, node)


def _refuse(b: Builder, facts: Facts, node: Node) -> None:
    raise UsageError(f"The {node.op} node '{node.label}' means something else in opset {b.opset}. Leave out --opset.")


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# By operator: the opset that changed it, and a rule that writes it for the builder's.
_CHANGES: dict[str, Sequence[tuple[int, Rule]]] = {
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), ((13, _axes_as_input),)),
    **dict.fromkeys((f"Reduce{kind}" for kind in _REDUCTIONS), ((18, _axes_as_input),)),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), ((13, _over_one_axis),)),
    "Split": ((13, _split), (_SPLIT_COUNTS_SINCE, _split)),
    "Dropout": ((12, _refuse),),
    "Resize": ((13, _resize),),
    "BatchNormalization": ((14, _batch_norm),),
    "RoiAlign": ((16, _refuse),),
    "DFT": ((20, _refuse),),
    "GridSample": ((20, _refuse),),
    "GroupNormalization": ((21, _refuse),),
}
