"""Compute logits for each row's last unpadded token only."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.read import Model
from gqa_fuser.lift.head import find_head, logits_by_branch
from gqa_fuser.lower.inputs import Inputs
from gqa_fuser.probe.facts import Facts
from gqa_fuser.probe.shapes import ENDLESS


def keep_last_token(facts: Facts) -> Model:
    """The first output becomes [batch, 1, vocabulary]."""
    index, roles = facts.index, facts.roles
    logits = index.main.outputs[0]
    if (facts[logits].shape or ())[1:2] == (1,):
        return index.model
    additions = {}
    for number, (scope, output) in enumerate(logits_by_branch(index.main)):
        head = find_head(facts, scope, output)
        if head is None:
            raise UsageError(
                f"--last-token-logits found no linear layer that gives '{logits.name}' token by token. Leave it out."
            )
        b = Builder(index.model.opset, index.names, f"gqa_fuser/last_token_{number}")
        _copy_head(
            b, *head, _last(Inputs(b, facts, scope, None), head[0]) if roles.mask else b.slice(head[0], -1, ENDLESS, 1)
        )
        additions[scope] = b.nodes
    return splice(index, additions)


def _last(inputs: Inputs, hidden_bsc: Tensor) -> str:
    b, roles = inputs.b, inputs.roles
    ones_bs = b.op("Slice", inputs.ones_bt, b.op("Neg", inputs.size(roles.new)), [ENDLESS], [1])
    # The running count first reaches its greatest value at the last unpadded token.
    last_b = b.op("ArgMax", b.op("Cast", b.op("CumSum", ones_bs, 1), to=TensorProto.INT32), axis=1, keepdims=0)
    starts_b = b.op("Mul", b.op("Range", 0, inputs.scalar(roles.batch), 1), inputs.size(roles.new))
    rows = b.along("Unsqueeze", b.op("Add", starts_b, last_b), [1])
    return b.op("Gather", b.op("Flatten", hidden_bsc, axis=2), rows)


def _copy_head(b: Builder, hidden: Tensor, nodes: list[Node], last: str) -> None:
    names = {hidden: last}
    for node in nodes:
        outputs = [
            tensor.name if node is nodes[-1] else b.name(node.proto.op_type) for tensor in node.outputs if tensor
        ]
        made = b.copy(node.proto, [names.get(t, t.name) if t else "" for t in node.inputs], outputs[0])
        made.output.extend(outputs[1:])
        names |= zip(filter(None, node.outputs), outputs, strict=True)
