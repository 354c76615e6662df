"""The decomposition of each operator that `unfuse` knows, other than GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Callable

from gqa_fuser.decompositions import activations, attention, blocks, embeddings, integers
from gqa_fuser.decompositions.blocks import NewWeights, Rows
from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.decompositions.inlining import DECOMPOSITIONS
from gqa_fuser.graph.ops import MS

INTEGER_PRODUCTS: dict[str, Callable[[Decomposition], None]] = {
    MS + "DynamicQuantizeMatMul": integers.decompose_dynamic_product,
    MS + "MatMulIntegerToFloat": integers.decompose_integer_product,
}
OPERATORS: dict[str, Callable[[Decomposition], None]] = {
    **DECOMPOSITIONS,
    **INTEGER_PRODUCTS,
    MS + "DequantizeLinear": integers.decompose_conversion,
    MS + "EmbedLayerNormalization": embeddings.decompose_embed_norm,
    MS + "FusedConv": activations.decompose_fused_conv,
    MS + "FusedGemm": activations.decompose_fused_gemm,
    MS + "QAttention": attention.decompose_quantized_attention,
    MS + "QEmbedLayerNormalization": embeddings.decompose_quantized_embed_norm,
    MS + "QGemm": integers.decompose_quantized_gemm,
    MS + "QLinearAdd": integers.between_conversions("Add", 2),
    MS + "QLinearAveragePool": integers.decompose_quantized_pool,
    MS + "QLinearConcat": integers.decompose_quantized_concat,
    MS + "QLinearGlobalAveragePool": integers.between_conversions("GlobalAveragePool", 1),
    MS + "QLinearLeakyRelu": integers.between_conversions("LeakyRelu", 1, "alpha"),
    MS + "QLinearMul": integers.between_conversions("Mul", 2),
    MS + "QLinearSigmoid": integers.between_conversions("Sigmoid", 1),
    MS + "QLinearSoftmax": integers.decompose_quantized_softmax,
    MS + "QLinearWhere": integers.decompose_quantized_where,
    MS + "QuantizeLinear": integers.decompose_conversion,
    MS + "RelativePositionBias": embeddings.decompose_relative_bias,
}
# These may store their weights anew.
BLOCKED: dict[str, Callable[[Decomposition, NewWeights], Rows]] = {
    MS + "GatherBlockQuantized": blocks.decompose_blocked_lookup,
    MS + "MatMulBnb4": blocks.decompose_code_book_product,
    MS + "MatMulNBits": blocks.decompose_blocked_product,
}
NO_CPU_KERNEL = frozenset({MS + "RelativePositionBias"})
