"""The precisions that a file's name can stand for, as transformers.js calls them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.ops import GQA, MATRIX_PRODUCTS, MS
from gqa_fuser.ir.settings import Settings

_FLOAT_BITS = 32
_PACKED = {MS + "MatMulNBits", MS + "GatherBlockQuantized"}
_INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger", MS + "DynamicQuantizeMatMul", MS + "MatMulIntegerToFloat"}


@dataclass(frozen=True)
class Dtype:
    name: str
    suffix: str  # ends the stem of a file's name
    bits: int = _FLOAT_BITS  # of the quantized weights
    floats: int = TensorProto.FLOAT  # the type of all else

    def after(self, settings: Settings) -> Dtype:
        """What the lossy passes make of a graph of this dtype."""
        bits = min(self.bits, 8 if settings.has_integer_products else settings.weight_bits or _FLOAT_BITS)
        floats = settings.half_type or self.floats
        return self if (bits, floats) == (self.bits, self.floats) else _named(bits, floats)


FP32 = Dtype("fp32", "")
FP16 = Dtype("fp16", "_fp16", floats=TensorProto.FLOAT16)
BF16 = Dtype("bf16", "_bf16", floats=TensorProto.BFLOAT16)  # the only one that transformers.js does not know
Q8 = Dtype("q8", "_quantized", 8)
# Each comes before those that have lost more.
DTYPES = (
    FP32,
    FP16,
    BF16,
    Q8,
    Dtype("int8", "_int8", 8),
    Dtype("uint8", "_uint8", 8),
    Dtype("q4", "_q4", 4),
    Dtype("q4f16", "_q4f16", 4, TensorProto.FLOAT16),
    Dtype("bnb4", "_bnb4", 4),
    Dtype("q2", "_q2", 2),
    Dtype("q2f16", "_q2f16", 2, TensorProto.FLOAT16),
    Dtype("q1", "_q1", 1),
    Dtype("q1f16", "_q1f16", 1, TensorProto.FLOAT16),
)


def _named(bits: int, floats: int) -> Dtype:
    """A mix that has no name of its own, such as 8 bits beside float16, goes by its weights."""
    alike = [each for each in DTYPES if each.bits == bits] or [Q8]
    return next((each for each in alike if each.floats == floats), alike[0])


def split_name(path: PurePath | str) -> tuple[str, Dtype]:
    """A file's stem without the suffix of a dtype, and the dtype that it stands for."""
    stem = PurePath(path).stem
    dtype = next((each for each in DTYPES if each.suffix and stem.endswith(each.suffix)), FP32)
    return stem.removesuffix(dtype.suffix), dtype


def dtype_of(facts: Facts) -> Dtype:
    """The dtype that the suffix of the graph's file names, or else the one that its nodes show."""
    path = facts.index.model.path
    if path and split_name(path)[1] is not FP32:
        return split_name(path)[1]
    nodes = facts.index.nodes()
    widths = [int(node.get("bits", 4)) for node in nodes if node.op in _PACKED]
    widths += [8 for node in nodes if node.op in _INTEGER_PRODUCTS]
    results = [node.output for node in nodes if node.op == GQA or node.op in MATRIX_PRODUCTS]
    types = {facts[tensor].dtype for tensor in results or facts.index.main.outputs}
    floats = next((each.floats for each in (FP16, BF16) if each.floats in types), FP32.floats)
    return _named(min(widths, default=_FLOAT_BITS), floats)
