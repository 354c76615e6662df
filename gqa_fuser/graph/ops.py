"""Sets of operators by what analysis needs to know of them, and the operands of the scatter operators."""

from __future__ import annotations

from gqa_fuser.graph.index import Node, Tensor

MS = "com.microsoft."
GQA = MS + "GroupQueryAttention"
SKIP_RMS_NORM = MS + "SkipSimplifiedLayerNormalization"

CASTS = frozenset({"Cast", "CastLike"})
# The elements keep their order in memory.
RESHAPES = CASTS | {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
# Each output element is a copy of one element of the first input (of any input, for Concat).
MOVES = RESHAPES | {"Transpose", "Slice", "Split", "Concat", "Expand", "Tile", "Gather"}
LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND", MS + "GatherBlockQuantized"})
SCATTERS = frozenset({"ScatterND", "ScatterElements", "TensorScatter"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
LOGIC = frozenset({"And", "Or", "Xor", "Not"})
PRODUCTS = frozenset({"MatMul", "Einsum"})
# A product of matrices in any precision.
MATRIX_PRODUCTS = PRODUCTS | {
    "Gemm",
    "MatMulInteger",
    "QLinearMatMul",
    MS + "DynamicQuantizeMatMul",
    MS + "FusedGemm",
    MS + "FusedMatMul",
    MS + "MatMulBnb4",
    MS + "MatMulIntegerToFloat",
    MS + "MatMulNBits",
}
CONVOLUTIONS = frozenset({"Conv", "ConvInteger", "ConvTranspose", "QLinearConv", MS + "FusedConv"})
ROTARY = frozenset({"RotaryEmbedding", MS + "RotaryEmbedding"})


def scatter_indices(node: Node) -> Tensor | None:
    """The input that says where a scatter writes. TensorScatter may have none, and then writes from slot 0."""
    return node.input(2 if node.op == "TensorScatter" else 1)


def scatter_updates(node: Node) -> Tensor:
    return node.required(1 if node.op == "TensorScatter" else 2)
