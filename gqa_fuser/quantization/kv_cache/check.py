"""A node with a quantized cache, against attention over the dequantized cache. That much is exact."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.weights import Array
from gqa_fuser.quantization.kv_cache.layers import head_size, unquantized
from gqa_fuser.quantization.kv_cache.scales import whole_numbers
from gqa_fuser.runtime.gqa import SLOTS, Gqa
from gqa_fuser.runtime.session import CannotRun, small_session

_PAST = 5
_NEW = 3
_TOLERANCE = 5e-4
_OPSET = 17
_IR_VERSION = 8
_RESULTS = ("context", "keys", "values")


def verify_layer(facts: Facts, node: Node) -> None:
    """With the node's own attributes and scales, on random operands of the size that its scales expect."""
    try:
        error = _Trial(facts, node).error()
    except CannotRun as failure:
        raise VerificationError(f"The quantized cache of '{node.label}' does not run: {failure}.") from failure
    if not error <= _TOLERANCE:
        raise VerificationError(
            f"With a quantized cache, '{node.label}' is off by {error:.1e} from attention over the dequantized one. "
            "Nothing was written."
        )


class _Trial:
    def __init__(self, facts: Facts, node: Node) -> None:
        read = Gqa.read(node)
        self._size = head_size(facts, node)
        self._bits = read.kv_cache_bit_width
        self._random = np.random.default_rng(0)
        stored = [scale.stored for scale in (read.k_scale, read.v_scale) if scale]
        self._scales = [facts.index.model.weights.array(each)[0, :, 0] for each in stored if each is not None]
        # Rotary, norms and the bias come before or after the cache, and the fusion's own check has covered them.
        self._gqa = replace(read.with_inputs([]), do_rotary=0, rotary_interleaved=0, sliding_window_cache=0)

    def error(self) -> float:
        gqa = self._gqa
        pasts = [self._numbers(_PAST) for _ in self._scales]
        news = [(self._numbers(_NEW) + self._noise(_NEW)) * scales[:, None] for scales in self._scales]
        query = (
            self._random.standard_normal((1, _NEW, gqa.num_heads * self._size)) / self._scales[0].max() / 2**self._bits
        )
        given = {"query": query, "k_scale": self._scales[0], "v_scale": self._scales[1]}
        context, *presents = self._run(gqa, given, news, [self._packed(past) for past in pasts])

        rounded = [whole_numbers(new, scales, self._bits) for new, scales in zip(news, self._scales, strict=True)]
        caches = [np.concatenate(pair, axis=2) for pair in zip(pasts, rounded, strict=True)]
        if not all(
            np.array_equal(present, self._packed(cache)) for present, cache in zip(presents, caches, strict=True)
        ):
            return np.inf
        floats = [cache * scales[:, None] for cache, scales in zip(caches, self._scales, strict=True)]
        old, new = ([each[:, :, part] for each in floats] for part in (slice(_PAST), slice(_PAST, None)))
        expected, *_ = self._run(unquantized(gqa), {"query": query}, new, old)
        return float(np.abs(context - expected).max() / np.abs(expected).max())

    def _numbers(self, tokens: int) -> Array:
        shape = (1, self._gqa.kv_num_heads, tokens, self._size)
        return self._random.integers(-(2 ** (self._bits - 1)), 2 ** (self._bits - 1), shape)

    def _noise(self, tokens: int) -> Array:
        """It stays clear of ties, which may be rounded either way."""
        return self._random.uniform(-0.4, 0.4, (1, self._gqa.kv_num_heads, tokens, self._size))

    def _packed(self, numbers: Array) -> Array:
        if self._bits == 8:
            return numbers.astype(np.int8)
        nibbles = (numbers + 8).astype(np.uint8)
        return np.asarray(nibbles[..., ::2] | (nibbles[..., 1::2] << 4))

    def _run(self, gqa: Gqa[str], given: dict[str, Array], news: list[Array], pasts: list[Array]) -> list[Array]:
        key, value = (new.transpose(0, 2, 1, 3).reshape(1, _NEW, -1) for new in news)
        feeds = given | {"key": key, "value": value, "past_key": pasts[0], "past_value": pasts[1]}
        feeds = {
            name: np.ascontiguousarray(each, np.float32 if each.dtype.kind == "f" else None)
            for name, each in feeds.items()
        }
        feeds["seqlens_k"] = np.array([_PAST + _NEW - 1], np.int32)
        feeds["total_sequence_length"] = np.array(_PAST + _NEW, np.int32)
        b = Builder(_OPSET, set(), "trial")
        gqa.with_inputs([slot if slot in feeds else "" for slot in SLOTS]).write(b, _RESULTS)
        types = {name: helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in feeds.items()}
        inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
        graph = helper.make_graph(b.finish(), "trial", inputs, list(map(helper.make_empty_tensor_value_info, _RESULTS)))
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return small_session(model.SerializeToString()).run(feeds)
