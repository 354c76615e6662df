"""The operators whose behaviour probes pin down. The audit refuses any other."""

from onnx import TensorProto

from gqa_fuser.analysis.tensor_info import INTEGERS
from gqa_fuser.graph.ops import COMPARISONS, LOGIC, LOOKUPS, MOVES, PRODUCTS

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Neg"})
CASTS = frozenset({"Cast", "CastLike"})
REDUCTIONS = frozenset({"ReduceSum", "CumSum", "ReduceMax", "ReduceMin", "ArgMax"})
HOLD_POSITIONS = INTEGERS | {TensorProto.FLOAT, TensorProto.DOUBLE}  # float16 skips whole numbers from 2,048 on
# Elementwise. On operands that take few values, the result takes few values too.
ON_FLAGS = ARITHMETIC | COMPARISONS | LOGIC | {"Div", "Where", "Min", "Max", "Clip", "Abs", "Tanh", "Sum"}
# One formula at every position, with no threshold at which it switches to another.
SMOOTH = ARITHMETIC | MOVES | LOOKUPS | PRODUCTS | {"Div", "Pow", "Reciprocal", "Cos", "Sin", "Range", "CumSum"}
