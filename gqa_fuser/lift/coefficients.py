"""The factors of an operand that differ from token to token: the cosines and sines of a rotary, if it has one."""

from __future__ import annotations

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.lift.context import Context
from gqa_fuser.probe.audited import leaves_of


def coefficient_id(context: Context, tensor: Tensor) -> int:
    """Equal for tensors that are computed alike."""
    return context.once(("id", tensor), lambda: context.fingerprint([tensor]))


def coefficient_of(context: Context, node: Node) -> Tensor | None:
    """What the node multiplies its data by, if it is a Mul and that differs from token to token."""
    if node.op != "Mul":
        return None
    others = [tensor for tensor in node.reads if not context.facts.is_data(tensor)]
    if len(others) == 1 and _varies(context, others[0]):
        return others[0]
    return None


def _varies(context: Context, tensor: Tensor) -> bool:
    facts = context.facts
    if tensor.weight is not None or facts.scalar(tensor) is not None:
        return False
    shape = facts[tensor].shape or ()
    if not all(isinstance(dim, int) for dim in shape):
        return True
    return any(leaf.weight is None for leaf in leaves_of(context.evaluator, context.scope, tensor))


def coefficient_groups(context: Context, source: Tensor, target: Tensor) -> list[list[Tensor]]:
    """The coefficients on the way from `source` to `target`, with those that are computed alike in one group."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in _coefficients_between(context, source, target):
        groups.setdefault(coefficient_id(context, tensor), []).append(tensor)
    return list(groups.values())


def _coefficients_between(context: Context, source: Tensor, target: Tensor) -> list[Tensor]:
    found = []
    pending = [target]
    seen = {source}
    while pending:
        tensor = pending.pop()
        if tensor in seen or tensor.producer is None:
            continue
        seen.add(tensor)
        coefficient = coefficient_of(context, tensor.producer)
        if coefficient and coefficient not in found:
            found.append(coefficient)
        pending += context.facts.data_inputs(tensor.producer)
    return found
