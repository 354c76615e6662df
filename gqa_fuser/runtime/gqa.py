"""GroupQueryAttention's schema: its slots and attributes by name, and what they mean in which release."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.runtime.releases import Version
from gqa_fuser.runtime.targets import Feature

T = TypeVar("T")

WINDOW_INCLUDES_SELF: Version = (1, 24)  # before this, local_window_size=W let a token see W + 1 keys
NO_WINDOW = -1
AFTER_SOFTMAX = 2  # the qk_output with which the fourth output has the attention weights
_NIBBLE = 4
# The most inputs, empty ones included, that the schema allows in the releases before each of these.
_INPUT_COUNTS = {(1, 22): 9, (1, 23): 11, (1, 25): 12, (1, 28): 14, (1, 32): 16}


class Lengths(Enum):
    """What `seqlens_k` counts."""

    SLOTS = auto()  # every slot of the cache, so padding has to be hidden by a bias
    TOKENS = auto()  # each row's unpadded tokens, so the kernel closes the gaps in that row's cache


@dataclass(frozen=True, kw_only=True)
class _Slots(Generic[T]):
    """The inputs of GroupQueryAttention, in the schema's order."""

    query: T | None = None  # or Q, K and V side by side, if there is no key
    key: T | None = None
    value: T | None = None
    past_key: T | None = None
    past_value: T | None = None
    seqlens_k: T | None = None
    total_sequence_length: T | None = None
    cos_cache: T | None = None
    sin_cache: T | None = None
    position_ids: T | None = None
    attention_bias: T | None = None
    head_sink: T | None = None
    k_scale: T | None = None
    v_scale: T | None = None
    q_norm_weight: T | None = None
    k_norm_weight: T | None = None
    query_seqlens: T | None = None


@dataclass(frozen=True, kw_only=True)
class _Attributes:
    """The attributes of GroupQueryAttention, each with the value that applies when it is left out."""

    num_heads: int = 0
    kv_num_heads: int = 0
    scale: float = 0.0  # 0 is 1 / sqrt(head size)
    softcap: float = 0.0
    local_window_size: int = NO_WINDOW
    do_rotary: int = 0
    rotary_interleaved: int = 0
    qk_norm_epsilon: float = 1e-6
    causal: int = 1
    smooth_softmax: int = -1  # only 1 turns it on
    qk_output: int = 0
    sliding_window_cache: int = 0
    k_quant_type: bytes = b"NONE"
    v_quant_type: bytes = b"NONE"
    kv_cache_bit_width: int = 0


SLOTS = tuple(field.name for field in dataclasses.fields(_Slots))
_DEFAULTS = dataclasses.asdict(_Attributes())


@dataclass(frozen=True, kw_only=True)
class Gqa(_Slots[T], _Attributes):
    """One node. Its slots hold tensors when it was read, and their names when it is to be written."""

    @staticmethod
    def read(node: Node) -> Gqa[Tensor]:
        given: dict[str, Any] = dict(zip(SLOTS, node.inputs, strict=False))
        for attribute in node.proto.attribute:
            if attribute.name in _DEFAULTS:
                given[attribute.name] = node.get(attribute.name)
        return Gqa(**given)

    def with_inputs(self, names: Sequence[str]) -> Gqa[str]:
        """A copy whose input slots hold these tensor names, in the schema's order."""
        slots = dict.fromkeys(SLOTS) | {slot: name or None for slot, name in zip(SLOTS, names, strict=False)}
        fields: dict[str, Any] = vars(self) | slots
        return Gqa(**fields)

    def write(self: Gqa[str], builder: Builder, outputs: Sequence[str], name: str = "") -> None:
        """Add the node to a graph.

        Attributes at their defaults are left out, since older releases reject unknown ones.
        """
        inputs = [getattr(self, slot) for slot in SLOTS]
        attributes = {key: getattr(self, key) for key, default in _DEFAULTS.items() if getattr(self, key) != default}
        builder.node(GQA, inputs, outputs, name, **attributes)

    @property
    def is_packed(self) -> bool:
        return self.key is None

    @property
    def has_quantized_cache(self) -> bool:
        unquantized = self.k_quant_type == self.v_quant_type == _DEFAULTS["k_quant_type"]
        return not unquantized or self.k_scale is not None or self.v_scale is not None

    @property
    def packs_its_cache(self) -> bool:
        """True if the cache is quantized to 4 bits, and so holds two channels in each byte."""
        return self.has_quantized_cache and self.kv_cache_bit_width == _NIBBLE

    def features(self, *, partial_rotary: bool, padded: bool, borrowed: bool = False) -> list[Feature]:
        """The kernel features that this node needs. The arguments are facts that the node alone does not show."""
        rotates = bool(self.do_rotary)
        used = {
            Feature.OPERATOR: True,
            Feature.PACKED_QKV: self.is_packed,
            Feature.DO_ROTARY: rotates,
            Feature.DO_ROTARY_PADDED: rotates and padded,
            Feature.DO_ROTARY_INTERLEAVED: rotates and bool(self.rotary_interleaved),
            Feature.DO_ROTARY_PARTIAL: rotates and partial_rotary,
            Feature.POSITION_IDS: self.position_ids is not None,
            Feature.ATTENTION_BIAS: self.attention_bias is not None,
            Feature.WINDOW: self.local_window_size > 0,
            Feature.SOFTCAP: bool(self.softcap),
            Feature.HEAD_SINK: self.head_sink is not None,
            Feature.QK_NORM: self.q_norm_weight is not None,
            Feature.WEIGHTS_OUTPUT: bool(self.qk_output),
            Feature.QUERY_SEQLENS: self.query_seqlens is not None,
            Feature.NON_CAUSAL: not self.causal,
            Feature.NO_PAST: self.past_key is None,
            Feature.WINDOW_CACHE: bool(self.sliding_window_cache),
            Feature.WINDOW_CACHE_BIAS: bool(self.sliding_window_cache) and self.attention_bias is not None,
            Feature.QUANTIZED_CACHE: self.has_quantized_cache,
            Feature.QUANTIZED_CACHE_4_BITS: self.packs_its_cache,
            Feature.BORROWED: borrowed,
            Feature.BORROWED_WINDOW: borrowed and self.local_window_size > 0,
        }
        return [feature for feature, is_used in used.items() if is_used]

    def keys_seen(self, old_window: bool) -> int | None:
        """How many keys a token sees, its own included. None is all of them."""
        if self.local_window_size <= 0:
            return None
        return self.local_window_size + 1 if old_window else self.local_window_size


def has_old_window(release: Version | None) -> bool:
    """True if `local_window_size` does not count the token itself in this release. None is the newest release."""
    return release is not None and release < WINDOW_INCLUDES_SELF


def window_size(keys_seen: int | None, old_window: bool) -> int:
    """The inverse of `Gqa.keys_seen`."""
    if keys_seen is None:
        return NO_WINDOW
    return keys_seen - 1 if old_window else keys_seen


def most_inputs(release: Version | None) -> int:
    for until, count in _INPUT_COUNTS.items():
        if release and release < until:
            return count
    return len(SLOTS)


def beyond_the_schema(node: Node) -> Iterator[str]:
    """Describe each input or attribute of a node from a later release that `Gqa` would drop."""
    if any(node.inputs[len(SLOTS) :]):
        yield f"more than {len(SLOTS)} inputs"
    for attribute in node.proto.attribute:
        if attribute.name not in _DEFAULTS:
            yield f"the attribute {attribute.name}"
