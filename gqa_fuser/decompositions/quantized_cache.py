"""What GroupQueryAttention does with a quantized cache, in standard operators.

It stores round(x / scale), clipped to 8 or 4 bits, and attends to the stored numbers times the scale. With 4 bits, a
byte holds two channels, each plus 8, and the even channel is the low nibble.
"""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.decompositions.decomposition import Decomposition
from gqa_fuser.graph.index import Tensor
from gqa_fuser.runtime.gqa import Gqa

_FLOAT = TensorProto.FLOAT
_TYPES = {8: TensorProto.INT8, 4: TensorProto.UINT8}
_MODES = (b"PER_TENSOR", b"PER_CHANNEL")
_NIBBLE = 16  # the number of values that 4 bits hold
_OFFSET = _NIBBLE // 2


class QuantizedCache:
    def __init__(self, e: Decomposition) -> None:
        self._e = e
        self._b = e.b
        self._gqa = Gqa.read(e.node)

    @staticmethod
    def is_known(e: Decomposition) -> bool:
        """True if the node's cache holds integers of 8 or 4 bits, with scales for the keys and for the values."""
        gqa = Gqa.read(e.node)
        types = {e.facts[past].dtype if past else 0 for past in (gqa.past_key, gqa.past_value)}
        has_scales = bool(gqa.k_scale and gqa.v_scale) and gqa.k_quant_type in _MODES and gqa.v_quant_type in _MODES
        return has_scales and types == {_TYPES.get(gqa.kv_cache_bit_width)}

    def quantized(self, x_bgsd: str, scale: Tensor | None) -> str:
        b = self._b
        scaled = b.op("Div", b.convert(x_bgsd, self._e.dtype, _FLOAT), self._by_head(scale))
        if not self._gqa.packs_its_cache:
            return b.op("QuantizeLinear", scaled, self._number(1), b.number(0, TensorProto.INT8))
        clipped = b.op("Clip", scaled, self._number(-_OFFSET), self._number(_OFFSET - 1))
        nibbles = b.cast(b.op("QuantizeLinear", clipped, self._number(1), b.number(_OFFSET, TensorProto.UINT8)), _FLOAT)
        low, high = (b.slice(nibbles, first, self._size, step=2) for first in (0, 1))
        return b.cast(b.op("Add", low, b.op("Mul", high, self._number(_NIBBLE))), TensorProto.UINT8)

    def dequantized(self, stored_bgtd: str, scale: Tensor | None) -> str:
        b = self._b
        numbers = b.cast(stored_bgtd, _FLOAT)
        if self._gqa.packs_its_cache:
            high = b.op("Floor", b.op("Div", numbers, self._number(_NIBBLE)))
            low = b.op("Sub", numbers, b.op("Mul", high, self._number(_NIBBLE)))
            pairs = b.concat([b.along("Unsqueeze", each, [4]) for each in (low, high)], axis=4)
            numbers = b.op("Sub", b.op("Reshape", pairs, [0, 0, 0, self._size]), self._number(_OFFSET))
        return b.convert(b.op("Mul", numbers, self._by_head(scale)), _FLOAT, self._e.dtype)

    @property
    def _size(self) -> int:
        return self._e.fixed(self._e.node.output, -1) // self._gqa.num_heads

    def _by_head(self, scale: Tensor | None) -> str:
        """The scales in a shape that broadcasts to [batch, KV heads, tokens, head size]."""
        assert scale
        is_one = all(size == 1 for size in self._e.dims(scale))
        return self._b.op("Reshape", scale, [1] if is_one else [self._gqa.kv_num_heads, 1, self._size])

    def _number(self, value: float) -> str:
        return self._b.number(value, _FLOAT)
