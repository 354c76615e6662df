"""The pass that lowers a model's opset for DirectML, whose kernels end at opset 22.

In a later opset even a Reshape goes to the CPU. That costs two copies each time, and rules out graph capture.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto, defs

from gqa_fuser.decompositions.decompose import require_editable
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.inlining import InlinedDecomposition
from gqa_fuser.decompositions.norms import decompose_rms_norm
from gqa_fuser.decompositions.operators import decompose_standard_rotary
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.standard_ops import declare_opsets
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.runtime.targets import DML

OPSET = 22
_DECOMPOSITIONS: dict[str, Callable[[Decomposition], None]] = {
    "RMSNormalization": decompose_rms_norm,
    "RotaryEmbedding": decompose_standard_rotary,
}
# Their later versions only take further types, or attributes that are for those types alone.
_SAME_MEANING = {
    *("Cast", "CastLike", "Constant", "ConstantOfShape", "Flatten", "Identity", "If", "Pad", "Reshape", "Shape"),
    *("Size", "SplitToSequence", "Squeeze", "TopK", "Transpose", "Unsqueeze"),
}


class OlderOpsetPass(Rewrite):
    """It leaves the model as it is unless every node can be written in that opset.

    The comparison of the whole model covers the values.
    """

    name = "opset"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.kernel.target is DML and decoder.model.opset > OPSET

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        self._is_lowered = False

    def rewrite(self) -> Model:
        index = self.decoder.facts.index
        with attempt(f"the model in opset {OPSET}"):
            if index.model.proto.functions:
                raise Refuse(Code.NO_MATCH, "its functions have opsets of their own")
            model = splice(
                index, {scope: self._added(scope, at).finish() for at, scope in enumerate(index.main.walk())}
            )
            declare_opsets(model.proto, OPSET)
            self._is_lowered = True
            return model
        return self.decoder.model

    def _added(self, scope: Scope, number: int) -> Builder:
        require_editable(scope)
        facts = self.decoder.facts
        b = Builder(OPSET, facts.index.names, f"gqa_fuser/opset_{number}")
        inputs = StepInputs(b, facts, scope, facts.past(scope), from_mask=False)
        for node in scope.originals():
            if node.op in _DECOMPOSITIONS:
                _DECOMPOSITIONS[node.op](InlinedDecomposition(inputs, node, [node.output]))
            elif not self._is_in_opset(node):
                raise Refuse(Code.NO_MATCH, f"it does not have the {node.op} node '{node.label}'")
        return b

    def _is_in_opset(self, node: Node) -> bool:
        facts = self.decoder.facts
        opset = facts.index.model.opset
        if not defs.has(node.op, opset) or defs.get_schema(node.op, opset).since_version <= OPSET:
            return True
        known = defs.get_schema(node.op, OPSET).attributes if node.op in _SAME_MEANING else None
        has_old_types = all(facts[each].dtype <= TensorProto.INT4 for each in (*node.reads, node.output))
        return known is not None and has_old_types and all(each.name in known for each in node.proto.attribute)

    def summary(self) -> tuple[str, ...]:
        return (f"The model has opset {OPSET}, the last that DirectML has kernels for",) if self._is_lowered else ()
