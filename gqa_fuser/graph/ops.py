"""Operators, by what analysis needs to know of them."""

MS = "com.microsoft."
GQA = MS + "GroupQueryAttention"

# The elements keep their order in memory.
RESHAPES = frozenset({"Identity", "Guard", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "CastLike"})
# Each output element is a copy of one element of the first input (of any input, for Concat).
MOVES = RESHAPES | {"Transpose", "Slice", "Split", "Concat", "Expand", "Tile", "Gather"}
LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND", MS + "GatherBlockQuantized"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
LOGIC = frozenset({"And", "Or", "Xor", "Not"})
PRODUCTS = frozenset({"MatMul", "Einsum"})
ROTARY = frozenset({"RotaryEmbedding", MS + "RotaryEmbedding"})
# Fused attention, with the positions of its past inputs and their time axis.
ATTENTION = {
    "Attention": ((4, 5), 2),
    MS + "Attention": ((4,), 3),
    MS + "MultiHeadAttention": ((6, 7), 2),
    MS + "DecoderMaskedMultiHeadAttention": ((5, 6), 2),
    GQA: ((3, 4), 2),
}
