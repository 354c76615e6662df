"""The decomposition of an existing GroupQueryAttention node into the standard operators that it stands for.

A node whose lengths are sum(mask) - 1 is wrong for left padding. It is read as what it computes for each row alone:
padding is hidden, and positions and the window count only unpadded tokens. If gqa-fuser wrote it, the model's record
says what the graph before it did with the inputs that it refuses, and it is read as that graph.
"""

from __future__ import annotations

import functools

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.size import Size
from gqa_fuser.decompositions.decomposition import Bias, Decomposition, Heads, RotaryOperands
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.decompositions.gqa_lengths import LengthsMeaning, LengthsReader
from gqa_fuser.decompositions.quantized_cache import QuantizedCache
from gqa_fuser.graph.build import Argument
from gqa_fuser.graph.fusion import NAMESPACE, Trait
from gqa_fuser.graph.index import Node, Tensor, in_order
from gqa_fuser.runtime.gqa import AFTER_SOFTMAX, Gqa, Lengths, beyond_the_schema


def is_borrowing(facts: Facts, gqa: Gqa[Tensor]) -> bool:
    """True for a KV reader. It has no keys of its own, and its past is another node's present."""
    return gqa.key is not None and (facts[gqa.key].shape or ())[1:2] == (0,)


def _shared_presents(facts: Facts, node: Node) -> tuple[Tensor | None, ...] | None:
    """For a KV reader, the owner's two presents. None for a layer that has its own keys and values.

    Where the kernel takes no empty keys, gqa-fuser has the reader append the owner's keys to the owner's past again.
    """
    gqa = Gqa.read(node)
    if is_borrowing(facts, gqa):
        return gqa.past_key, gqa.past_value
    is_a_copy = not any(present and (present.consumers or present.is_output) for present in node.outputs[1:3])
    if node not in facts.fused.layers or not is_a_copy or gqa.past_key is None or not facts.is_data(gqa.past_key):
        return None
    alike = [each for each in facts.fused.layers if each.scope is node.scope and each.inputs[3:5] == node.inputs[3:5]]
    owner = in_order(alike)[0]
    return None if owner is node else owner.outputs[1:3]


def decompose_gqa(e: Decomposition, reader: LengthsReader) -> ExistingGqa:
    found = read_gqa(e, reader)
    e.stand_for(found)
    GqaDecomposer(e, found, has_past(e)).spell()
    return found


def read_gqa(e: Decomposition, reader: LengthsReader) -> ExistingGqa:
    """Finds out what the node's lengths count. Raises Refuse if the node cannot be decomposed."""
    gqa = Gqa.read(e.node)
    require_readable(e)
    assert gqa.seqlens_k  # the schema requires it
    past = _past_length(e, gqa)
    record = e.facts.fused.layers.get(e.node)
    is_compact = record is not None and Trait.COMPACT in record.traits
    if record and record.form and record.form.counted and is_compact:
        # Such lengths look for each row's end, which is more than a plain count. The record says what they are.
        counted = LengthsMeaning(Lengths.TOKENS, binary="binary_mask" in record.guards, compact=True)
    else:
        counted = reader.read(e.node.scope, gqa.seqlens_k, past, gqa.attention_bias is not None)
    if counted.compact and not is_compact:
        raise e.refuse(f"lengths for compacted tokens, which only the metadata entry '{NAMESPACE}' could explain")
    lengths = Lengths.TOKENS if is_compact else counted.lengths  # without a past, they look like those of all slots
    if lengths is Lengths.TOKENS:  # its weights have no column for a padded token
        e.gives_only(3)
    return ExistingGqa.of(e.node, lengths, record, counted.binary)


def has_past(e: Decomposition) -> bool:
    return bool(e.facts.fused.has(e.node, Trait.STATIC) or _past_length(e, Gqa.read(e.node)) != 0)


def require_readable(e: Decomposition) -> None:
    gqa = Gqa.read(e.node)
    if e.facts.fused.is_lost:
        raise e.refuse(f"a form that only the metadata entry '{NAMESPACE}' explained, which another tool has dropped")
    for what in beyond_the_schema(e.node):
        raise e.refuse(what)
    record = e.facts.fusion
    is_ours = e.node in e.facts.fused.layers
    query_tokens = (e.facts[gqa.query].shape or ())[1:2] if gqa.query else ()
    unreadable = {
        "a quantized cache": gqa.has_quantized_cache and (e.is_for_lifting or not QuantizedCache.is_known(e)),
        "the attribute sliding_window_cache": gqa.sliding_window_cache and not _is_a_plain_window(e, gqa, is_ours),
        "a query for only the last token": is_ours and query_tokens == (1,) and e.facts.signature.new != 1,
        "nodes around it that compact the tokens, and that another tool has changed": bool(record and record.moves),
        "nodes around it that drop the padding, and that another tool has changed": bool(record and record.skips),
        "causal=0 and a window": not gqa.causal and gqa.local_window_size > 0,
        "empty keys and no past": is_borrowing(e.facts, gqa) and gqa.past_key is None,
        "the attribute smooth_softmax": gqa.smooth_softmax == 1,
        "local_window_size=0": gqa.local_window_size == 0,
        "a negative scale or softcap": min(gqa.scale, gqa.softcap) < 0,
    }
    for what, present in unreadable.items():
        if present:
            raise e.refuse(what)
    e.gives_only(4 if gqa.qk_output == AFTER_SOFTMAX else 3)


def _is_a_plain_window(e: Decomposition, gqa: Gqa[Tensor], is_ours: bool) -> bool:
    """True if a window-sized cache can be read as the growing one that it stands for.

    No other node may see the buffer. Only a node of gqa-fuser's is unfused so, since its original had such a cache.
    """
    states = [e.facts.signature.caches.get(past) if past else None for past in (gqa.past_key, gqa.past_value)]
    for state in states:
        if state is None or state.output is None or state.output.consumers or state.input.consumers != [e.node]:
            return False
    return (e.is_for_lifting or is_ours) and e.facts.signature.ruler is not None and gqa.local_window_size > 0


def _past_length(e: Decomposition, gqa: Gqa[Tensor]) -> Size:
    """The number of cached tokens. It is 0 in a branch without a cache, where a past input is only room to write in."""
    scope = e.node.scope
    if e.facts.past(scope) == 0 or gqa.past_key is None:
        return 0
    length: Size = e.dims(gqa.past_key)[2]
    return length - e.facts.signature.new if is_borrowing(e.facts, gqa) else length


class GqaDecomposer:
    """Builds the standard nodes for one GroupQueryAttention node."""

    def __init__(self, e: Decomposition, found: ExistingGqa, has_past: bool) -> None:
        gqa = Gqa.read(e.node)
        self._e = e
        self._b = e.b
        self._gqa = gqa
        self._found = found
        self._has_past = has_past
        self._size = e.fixed(e.node.output, -1) // max(gqa.num_heads, 1)
        self._new = e.length(gqa.query, 1)
        self._shared = _shared_presents(e.facts, e.node)
        self._past = e.length(gqa.past_key, 2) if has_past else e.b.argument(0)
        if is_borrowing(e.facts, gqa) and has_past:
            self._past = e.b.op("Sub", self._past, self._new)
        self._total = e.b.op("Add", self._past, self._new)

    def spell(self) -> None:
        e = self._e
        gqa = self._gqa
        query_bshd, *news_bsgd = self._operands()
        query_bhsd = self._rotated(self._normed(query_bshd, gqa.q_norm_weight))
        presents = key, value = self._presents(*news_bsgd)
        if gqa.has_quantized_cache:
            cache = QuantizedCache(e)
            key, value = cache.dequantized(key, gqa.k_scale), cache.dequantized(value, gqa.v_scale)
        given = Heads(query_bhsd, key, value, heads=gqa.num_heads, kv_heads=gqa.kv_num_heads, size=self._size)
        context = e.merge_heads(self._attend(given))
        e.finish(
            context, *presents, *([e.weights()] if any(e.node.outputs[3:]) and gqa.qk_output == AFTER_SOFTMAX else [])
        )

    def _attend(self, given: Heads) -> str:
        return self._e.attend(given, self._biases(), self._sinks())

    def _presents(self, key_bsgd: str, value_bsgd: str) -> tuple[str, str]:
        gqa = self._gqa
        if self._shared:
            return self._e.borrowed(self._shared[0]), self._e.borrowed(self._shared[1])
        key_bgsd = self._rotated(self._normed(key_bsgd, gqa.k_norm_weight))
        value_bgsd = self._e.heads_first(value_bsgd)
        if gqa.has_quantized_cache:
            cache = QuantizedCache(self._e)
            key_bgsd, value_bgsd = cache.quantized(key_bgsd, gqa.k_scale), cache.quantized(value_bgsd, gqa.v_scale)
        return self._appended(gqa.past_key, key_bgsd), self._appended(gqa.past_value, value_bgsd)

    def _has(self, trait: Trait) -> bool:
        """True if the export's behaviour that the trait names is to be restored.

        A node without guards serves the inputs on which it differs from the export, and `unfuse` has to agree with it.
        """
        if not self._e.is_for_lifting and not self._found.assertions:
            return False
        return self._e.facts.fused.has(self._e.node, trait)

    def _operands(self) -> list[str]:
        gqa = self._gqa
        counts = (gqa.num_heads, gqa.kv_num_heads, gqa.kv_num_heads)
        parts: list[Argument] = [gqa.query, gqa.key, gqa.value]
        if gqa.is_packed:
            parts = [*self._b.split(gqa.query, [count * self._size for count in counts])]
        return [self._b.op("Reshape", x, [0, 0, count, self._size]) for x, count in zip(parts, counts, strict=True)]

    def _normed(self, x_bshd: str, weight: Tensor | None) -> str:
        return self._e.rms_norm(x_bshd, weight, self._gqa.qk_norm_epsilon) if weight else x_bshd

    def _rotated(self, x_bshd: str) -> str:
        """Applies the node's RoPE, if any, and puts the heads first."""
        gqa = self._gqa
        if not gqa.do_rotary:
            return self._e.heads_first(x_bshd)
        if gqa.cos_cache is None or gqa.sin_cache is None:
            raise self._e.refuse("do_rotary and no tables")
        dims = 2 * self._e.fixed(gqa.cos_cache, -1)
        angles = RotaryOperands(
            gqa.cos_cache, gqa.sin_cache, self._positions_bs, dims, self._size, bool(gqa.rotary_interleaved)
        )
        return self._e.turn_to_heads_first(x_bshd, angles)

    def _appended(self, past: Tensor | None, new_bgsd: str) -> str:
        return self._e.append(past if self._has_past else None, new_bgsd)

    @functools.cached_property
    def _positions_bs(self) -> Argument:
        b = self._b
        if self._gqa.position_ids:
            return self._gqa.position_ids
        own_positions = self._e.facts.signature.positions
        if own_positions and (self._found.was_guarded("positions") or self._found.ignores_positions):
            return own_positions
        skips_padding = self._found.lengths is Lengths.TOKENS or self._has(Trait.POSITIONS_SKIP_PADDING)
        if not skips_padding or self._has(Trait.POSITIONS_COUNT_PADDING):
            return b.along("Unsqueeze", b.op("Range", self._past, self._total, 1), [0])
        has_started = b.cast(b.op("Greater", self._seen_bs, 0), TensorProto.INT64)
        return b.op("Mul", b.op("Sub", self._seen_bs, 1), has_started)

    @functools.cached_property
    def _mask(self) -> Tensor:
        mask = self._e.facts.signature.mask
        if mask is None:
            raise self._e.refuse("a record that counts on a mask, which the model no longer has")
        return mask

    @functools.cached_property
    def _seen_bt(self) -> str:
        """The number of unpadded tokens up to and including each."""
        b = self._b
        return b.op("CumSum", b.cast(b.cast(self._e.slots_of(self._mask), TensorProto.BOOL), TensorProto.INT64), 1)

    @functools.cached_property
    def _seen_bs(self) -> str:
        return self._b.op("Slice", self._seen_bt, self._b.along("Unsqueeze", self._past, [0]), [ENDLESS], [1])

    def _biases(self) -> list[Bias]:
        e = self._e
        distance = e.distance(self._past, self._new, self._total)
        biases: list[Bias] = [e.causal(distance)] if self._gqa.causal else []
        if self._gqa.attention_bias:
            biases.append(self._gqa.attention_bias)
        counts_tokens = self._found.lengths is Lengths.TOKENS
        if counts_tokens:
            biases.append(e.key_padding(self._mask))
        keys = e.facts.fused.keys_seen(e.node)
        if keys:
            skips_padding = counts_tokens and not self._has(Trait.WINDOW_COUNTS_PADDING)
            biases.append(e.window(self._distance_in_tokens() if skips_padding else distance, keys))
        return biases

    def _distance_in_tokens(self) -> str:
        b = self._b
        return b.op("Sub", b.along("Unsqueeze", self._seen_bs, [1, 3]), b.along("Unsqueeze", self._seen_bt, [1, 2]))

    def _sinks(self) -> str:
        b = self._b
        gqa = self._gqa
        if gqa.head_sink is None:
            return ""
        batch = b.along("Unsqueeze", self._e.length(gqa.query, 0), [0])
        shape = b.op("Concat", batch, [gqa.num_heads], b.along("Unsqueeze", self._new, [0]), [1], axis=0)
        return b.op("Expand", b.op("Reshape", gqa.head_sink, [1, gqa.num_heads, 1, 1]), shape)
