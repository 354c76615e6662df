"""The pass. The layers and the last token were written for capture already, so this is for the export's other nodes."""

from __future__ import annotations

from gqa_fuser.errors import VerificationError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.tensor_info import Shape
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.options import Options
from gqa_fuser.ort.gqa import Gqa
from gqa_fuser.passes.base import CannotCapture, Pass, Subject
from gqa_fuser.passes.capture.sizes import FixedSizes

_SIZED_BY_VALUES = {"NonZero", "Unique", "Compress", "NonMaxSuppression"}
# The first of the inputs that give a result its shape.
_SIZES_FROM = {
    "Range": 0,
    "ConstantOfShape": 0,
    "Slice": 1,
    "Reshape": 1,
    "Expand": 1,
    "Tile": 1,
    "TopK": 1,
    "Split": 1,
}


class CapturePass(Pass):
    name = "graph_capture"

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return bool(options.graph_capture)

    def rewrite(self) -> Model:
        facts = self.subject.facts
        index = facts.index
        b = Builder(index.model.opset, index.names, "gqa_fuser/capture")
        FixedSizes(facts, b).rewrite()
        model = splice(index, {index.main: b.finish()})
        _require_replayable(Index(model))
        return model

    def check(self, rewritten: Subject) -> None:
        """No value is computed in another way. The comparison of the whole model covers the rest."""
        before, after = (_output_shapes(each.facts) for each in (self.subject, rewritten))
        if any(None not in old and old != new for old, new in zip(before, after, strict=True)):
            raise VerificationError("With constant sizes, an output has another shape. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        return ("The graph can be captured: it has no control flow, and computes no sizes at run time",)


def _output_shapes(facts: Facts) -> list[Shape]:
    return [facts[tensor].shape or (None,) for tensor in facts.index.main.outputs]


def _require_replayable(index: Index) -> None:
    fed = set(index.main.inputs)  # and all that their values go into
    for node in index.nodes():
        if not fed.isdisjoint(node.value_reads):
            fed.update(filter(None, node.outputs))
        sizes = node.inputs[_SIZES_FROM.get(node.op, len(node.inputs)) :]
        if node.bodies:
            raise CannotCapture(f"the {node.op} node '{node.label}' is control flow")
        if node.op in _SIZED_BY_VALUES or not fed.isdisjoint(sizes):
            raise CannotCapture(f"the {node.op} node '{node.label}' takes a size from the values")
    for node in index.nodes():
        user = _user_of(node.output) if node.op in ("Shape", "Size") else None
        if user:
            raise CannotCapture(f"the {user.op} node '{user.label}' needs a size that is computed at run time")


def _user_of(size: Tensor) -> Node | None:
    """The first node that applies it to something else, other than as the operator's total, which is a host input."""
    for node in size.consumers:
        if node.op == GQA and Gqa.read(node).total_sequence_length is size:
            continue
        is_picked = node.op in ("Gather", "Slice", "Squeeze", "Unsqueeze", "Cast") and node.input(0) is size
        goes_on = (is_picked or node.op == "Concat") and not node.output.is_output
        user = _user_of(node.output) if goes_on else node
        if user:
            return user
    return None
