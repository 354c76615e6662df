"""The operators whose behaviour probes pin down. The audit refuses any other."""

from gqa_fuser.graph.ops import COMPARISONS, LOGIC, LOOKUPS, MOVES, PRODUCTS

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Neg"})
CASTS = frozenset({"Cast", "CastLike"})
# Elementwise. On operands that take few values, the result takes few values too.
ON_FLAGS = ARITHMETIC | COMPARISONS | LOGIC | {"Div", "Where", "Min", "Max", "Clip", "Abs", "Tanh", "Sum"}
# One formula at every position, with no threshold at which it switches to another.
SMOOTH = ARITHMETIC | MOVES | LOOKUPS | PRODUCTS | {"Div", "Pow", "Reciprocal", "Cos", "Sin", "Range", "CumSum"}
