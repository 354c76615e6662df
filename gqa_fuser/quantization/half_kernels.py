"""Whether a float32 node can be written in half precision: by its operator's schema, and by the operator table."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import AttributeProto, TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import CASTS, GQA, MS
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.operators import Use, type_name
from gqa_fuser.runtime.targets import CPU, CUDA

# onnxruntime's own operators whose float inputs and outputs are all of one type. ONNX has no schema that says so.
_OF_ONE_TYPE = {
    *(GQA, MS + "RotaryEmbedding", MS + "MatMulNBits", MS + "GatherBlockQuantized", MS + "FusedMatMul"),
    *(MS + "Gelu", MS + "FastGelu", MS + "BiasGelu", MS + "QuickGelu", MS + "Attention", MS + "MultiHeadAttention"),
    *("SimplifiedLayerNormalization", "LayerNormalization", MS + "SkipLayerNormalization"),
    MS + "SkipSimplifiedLayerNormalization",
}


class HalfKernels:
    def __init__(self, facts: Facts, kernel: Kernel, dtype: int) -> None:
        self._facts = facts
        self._dtype = dtype
        self._opset = facts.index.model.opset
        # The CPU provider runs no bfloat16 model, so there the default target stands for the one provider that does.
        self.kernel = Kernel(CUDA, kernel.version) if kernel.target is CPU and dtype == TensorProto.BFLOAT16 else kernel

    def has_half_form(self, node: Node) -> bool:
        """Whether its schema lets all its float32 inputs and outputs be halves together."""
        facts = self._facts
        if any(not facts[tensor].dtype for tensor in (*node.inputs, *node.outputs) if tensor):
            return False
        if node.op in _OF_ONE_TYPE:
            has_statistics = node.op.endswith("Normalization") and any(node.outputs[1:3])
            return not has_statistics
        if "." in node.op or not onnx.defs.has(node.op, self._opset):
            return False
        schema = onnx.defs.get_schema(node.op, self._opset)
        inputs, outputs = (
            {
                _formal(formal, place)
                for place, each in enumerate(own)
                if each and facts[each].dtype == TensorProto.FLOAT
            }
            for formal, own in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
        )
        half = f"tensor({type_name(self._dtype)})"
        allowed = {each.type_param_str for each in schema.type_constraints if half in each.allowed_type_strs}
        follows_its_inputs = outputs <= inputs or node.op == "If" or (node.op in CASTS and bool(inputs))
        return follows_its_inputs and inputs | outputs <= allowed

    def has_half_kernel(self, node: Node) -> bool:
        """True if the narrow node runs on every device, and is not left to the CPU where the wide one would not be."""
        narrow, wide = self._use(node, self._dtype), self._use(node, TensorProto.FLOAT)
        placements = (
            pair
            for kernel in (self.kernel, *self.kernel.devices)
            for pair in zip(kernel.placements(narrow), kernel.placements(wide), strict=True)
        )
        return all(half.runs and (half.provider == full.provider or not full.runs) for half, full in placements)

    def _use(self, node: Node, dtype: int) -> Use:
        slots = {
            f"{side}{place}": dtype if self._facts[tensor].dtype == TensorProto.FLOAT else self._facts[tensor].dtype
            for side, tensors in (("i", node.inputs), ("o", node.outputs))
            for place, tensor in enumerate(tensors)
            if tensor
        }
        attributes = {
            each.name: each.s.decode() if each.type == AttributeProto.STRING else each.i
            for each in node.proto.attribute
            if each.type in (AttributeProto.STRING, AttributeProto.INT)
        }
        return Use(node.op, self._opset, dtype, slots, attributes)


def _formal(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], place: int) -> str:
    """The type variable of a schema's input or output at this position. The last one may be variadic."""
    return str(parameters[min(place, len(parameters) - 1)].type_str)
