"""The frozen description of one attention layer: what `lift` finds and `lower` builds from.

Axis letters in names, throughout the package: b batch, h query heads, g KV heads, s new tokens, p past tokens,
t past and new tokens, d head size, c channels (all of one token's elements).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from onnx import TensorProto

from gqa_fuser.analysis.signature import State, StateKind
from gqa_fuser.analysis.size import Size
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import Positions
from gqa_fuser.runtime.gqa import Lengths

S = TypeVar("S", bound=Size)

HIDDEN = -9900.0  # a bias that leaves a key no weight. Older exports add -10,000 rather than the lowest float


def blind_below(dtype: int) -> float:
    """The threshold under which a bias counts as the type's lowest value, which swamps any score added to it."""
    return -6e4 if dtype == TensorProto.FLOAT16 else -1e30


@dataclass(frozen=True)
class Arrangement:
    """A tensor's memory order, as [outer, batch, middle, tokens, inner]; batch and tokens may be swapped."""

    outer: int
    middle: int
    inner: int
    batch_first: bool = True
    batched: bool = True  # False if all rows of a batch share the values

    @property
    def width(self) -> int:
        return self.outer * self.middle * self.inner

    @property
    def is_flat(self) -> bool:
        """True if the tensor's memory order is already [batch, tokens, channels]."""
        return self.outer == self.middle == 1 and self.batch_first

    @property
    def permutation(self) -> list[int]:
        """The transpose from the five axes to [batch, tokens, outer, middle, inner]."""
        return [1, 3, 0, 2, 4] if self.batch_first else [3, 1, 0, 2, 4]

    @property
    def inverse_permutation(self) -> list[int]:
        return [self.permutation.index(axis) for axis in range(len(self.permutation))]

    def five_axes(self, batch: S) -> tuple[S | int, ...]:
        """The shape that splits the tensor into its five axes, with -1 for the tokens."""
        if self.batch_first:
            return self.outer, batch, self.middle, -1, self.inner
        return self.outer, -1, self.middle, batch, self.inner

    def tokens(self, array: Array, batch: int) -> Array:
        """The array as [batch, tokens, channels]."""
        batch = batch if self.batched else 1
        five = array.reshape(self.five_axes(batch))
        return five.transpose(self.permutation).reshape(batch, -1, self.width)

    def restore(self, array_bsc: Array) -> Array:
        """The inverse of `tokens`, up to a reshape."""
        five = array_bsc.reshape(*array_bsc.shape[:2], self.outer, self.middle, self.inner)
        return five.transpose(self.inverse_permutation)


@dataclass(frozen=True)
class Selection:
    """Some channels of a tensor, the same for every token."""

    tensor: Tensor
    arrangement: Arrangement
    columns: tuple[int, ...]

    @property
    def is_whole(self) -> bool:
        return self.columns == tuple(range(self.arrangement.width))


@dataclass(frozen=True)
class Choice:
    """One of LongRoPE's two sets of constants, short or long, from which the graph computes its RoPE angles."""

    given: Mapping[Tensor, Array] = field(compare=False)
    rows: int | None  # how many positions it has angles for, or is worth a table for


@dataclass(frozen=True)
class Switch:
    """LongRoPE's choice between two sets of angles. On either side, the angles depend on the position alone."""

    condition: Tensor  # one boolean for the step
    is_long: bool  # the condition's value for long sequences
    short: Choice
    long: Choice
    positions: Positions
    binary: bool


@dataclass(frozen=True)
class Rotary:
    """RoPE: (x, y) -> (x cos - y sin, y cos + x sin) on pairs of the first `dims` channels of each head."""

    dims: int
    interleaved: bool
    cos: Selection  # one column per pair
    sin: Selection
    signs: tuple[int, ...]  # each column of `sin` is multiplied by its sign
    identity: tuple[object, ...]  # equal for layers that rotate alike
    positions: Positions | None  # None unless the angles are proven to be a function of the position alone
    varies: str  # why `positions` is None; empty otherwise
    rows: int | None  # the length of the graph's own table, if it has one
    binary: bool = False  # the positions count the mask's values, so they can be rebuilt only for 0 and 1
    switch: Switch | None = None  # set if only LongRoPE's switch keeps the angles out of one table

    @property
    def goes_by_length(self) -> bool:
        """True if a token's angles may depend on more than its position, as LongRoPE's depend on the length."""
        return self.switch is not None or self.positions is None


@dataclass(frozen=True)
class HeadNorm:
    """A Q/K norm: x / sqrt(mean(x * x) + epsilon) * weight, over each head of `source`."""

    source: Selection
    weight: tuple[float, ...]
    epsilon: float


@dataclass(frozen=True)
class Bias:
    """An attention bias that is more than causality, padding and a window.

    Running `nodes` with zeros in place of `scores` computes it.
    """

    scores: Tensor
    nodes: tuple[Node, ...]
    reason: str
    wide: bool = False  # it is added in float32, and may hold values that half precision would round


@dataclass(frozen=True)
class Verbatim:
    """A mask that is taken as the graph computes it, with no notion of padding: every token keeps its values.

    A token is *blind* if its mask hides every key. It then gets the mean of some values, or zeros.
    """

    causal: bool  # no probe let a token see a later one
    from_input: str | None  # the model input that it comes from, if that has an entry for each query and key
    has_width: bool  # it reads the input that has an entry for each past and each new token
    hides_zeros: bool  # a 0 in the model's padding mask hides that token, as other code may expect
    blind: float  # the best bias of a blind token is at most this
    averages: bool  # whether such a token gets the mean of the values with that bias, unless it is minus infinity
    floors: bool  # the mask puts a constant in the place of scores, so a key that it hides has no score left
    plain: Mask | None  # the equivalent mask when nothing is padded, for a target that takes no bias
    why_not: str = "a token can attend to later tokens"  # the reason to report if the mask is not causal

    @staticmethod
    def without_a_mask(dtype: int) -> Verbatim:
        return Verbatim(
            causal=False,
            from_input=None,
            has_width=False,
            hides_zeros=True,
            blind=blind_below(dtype),
            averages=False,
            floors=False,
            plain=None,
            why_not="no mask hides later tokens from earlier ones",
        )


@dataclass(frozen=True)
class Mask:
    """Which keys each query attends to. The mask is causal unless `verbatim` says otherwise."""

    padded: bool  # keys are hidden where the model's mask input is 0
    window: int | None = None  # how many keys a token sees, its own included
    window_skips_padding: bool = False
    single_token: bool = False  # causal only because it is meant for one new token
    binary: bool = False  # mask values other than 0 and 1 mean something else
    bias: Bias | None = None
    opened_by: str | None = None  # an input, such as token types, with which the bias lets a token see later ones
    verbatim: Verbatim | None = None

    @property
    def has_width(self) -> bool:
        """Whether the number of tokens so far can be taken from an input that the mask reads."""
        return self.verbatim.has_width if self.verbatim else self.padded

    @property
    def is_causal(self) -> bool:
        return self.verbatim is None or self.verbatim.causal

    @property
    def window_counts_padding(self) -> bool:
        return bool(self.window) and not self.window_skips_padding


@dataclass(frozen=True)
class Write:
    """The indices at which a scatter writes a static cache.

    An index has one component for each axis of the cache that it addresses. Each component is either all zeros, or
    counts up along one axis of the index tensor.
    """

    indices: Tensor | None  # None if it is always written from slot 0
    # For each component, the axis along which it counts, or None if it is zero. Empty if the indices are just each
    # row's first slot.
    counters: tuple[int | None, ...] = ()
    slot: int = 0  # which component is the slot; it counts from the first free slot
    rows_axis: int | None = None  # the batch axis of the indices, along which the first slot may differ
    has_component_axis: bool = False  # the last axis of the indices holds the components, as in ScatterND


@dataclass(frozen=True)
class CacheSide:
    """The key half or the value half of a layer's KV cache. A present has the same layout as its past.

    The past and the present are an input and an output of the model, unless the graph trims or stacks its caches with
    nodes that fusion keeps.
    """

    past: Selection | None
    present: Tensor | None
    standard: bool  # [batch, KV heads, tokens, head size], and nothing else in the tensor
    buffer: Tensor | None = None  # in the no-cache branch of a merged decoder, the input that the other branch extends
    state: State | None = None  # the model's state that the past comes from
    time_axis: int = 2  # the token axis of the past
    write: Write | None = None


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (MLA). Each token has one cached row: keys = row @ K[head], values = row @ V[head].

    The operator gets that row as the key and the value of one head, and the matrices move to the query and the output.
    """

    key_size: int  # the head size of the original keys
    value_rows: int  # how many leading channels of the row the values depend on
    matrices: Callable[[], tuple[Array, Array]] = field(compare=False)  # [heads, row, size], computed when asked for


@dataclass(frozen=True)
class Parameter:
    """A constant with one slice per output channel of a projection, along its first or its last axis."""

    tensor: Tensor
    axis: Literal[0, -1]


@dataclass(frozen=True)
class Projection:
    """A linear layer, float or quantized: output = input @ weight + bias. `nodes` compute it, in order."""

    input: Tensor
    output: Tensor
    width: int
    nodes: tuple[Node, ...]
    parameters: tuple[Parameter, ...]
    recipe: tuple[object, ...]  # equal for projections that can be joined


@dataclass(frozen=True)
class AttentionBlock:
    """One attention layer: context = softmax(scale * rope(query) . keys + mask) . values."""

    scope: Scope
    label: str  # the label of the layer's anchor node, usually its Softmax
    dtype: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int  # the head size of the values, and so of the context
    query: Selection  # query and key are taken from before RoPE, if `rotary` is given
    key: Selection
    value: Selection
    projections: tuple[Projection, ...]  # the projections of query, key and value; empty unless all three have one
    norms: tuple[HeadNorm, HeadNorm] | None  # the Q/K norms whose results are `query` and `key`
    rotary: Rotary | None
    rotary_left: bool  # the graph applies a RoPE that is not lifted, and stays in front of the operator
    scale: float
    softcap: float | None
    sinks: tuple[float, ...] | None
    mask: Mask
    caches: tuple[CacheSide, CacheSide]
    context: Tensor
    heads_first: bool  # the context's memory order is bhsd rather than bshd
    past: Size  # the length of its cache
    existing: ExistingGqa | None  # the GroupQueryAttention node that it was lifted from
    keys: Size  # the number of keys, which is the last axis of the scores
    latent: Latent | None = None  # with MLA, `key`, `value` and `caches` describe the parts of the cached row
    store: tuple[object, ...] = ()  # equal for layers that attend to the same keys and values
    products: frozenset[Node] = frozenset()  # the layer's two matrix products: query with keys, and weights with values
    other_readers: frozenset[Node] = frozenset()  # the products of other layers that read its cache
    weights: tuple[Tensor, ...] = ()  # its attention weights in the memory order bhst, where the model outputs them
    is_kv_reader: bool = False  # KV sharing: it attends to the keys and values of an earlier layer
    has_kv_readers: bool = False
    leak: str | None = None  # how a later node may read its padded tokens
    fallback: AttentionBlock | None = (
        None  # the same layer with a verbatim mask, for when this form is not exact for every input
    )
    was_counting: bool = False  # `unfuse` made it from a node that reads only each row's sum of the mask
    # This block is a fallback, and other layers rely on its mask to hide their padded tokens. A guard checks that it
    # does.
    vouches: bool = False

    @property
    def lengths(self) -> Lengths:
        """What the original's sequence lengths count: cache slots, or unpadded tokens.

        Only a GroupQueryAttention node that was already in the model can have a cache without gaps for padding.
        """
        return self.existing.lengths if self.existing else Lengths.SLOTS

    @property
    def counts_mask(self) -> bool:
        """Whether the original reads only each row's sum off the mask, and so keeps each row's cache compact."""
        return self.existing.counts_mask if self.existing else self.was_counting and self.mask.padded

    @property
    def takes_ragged_masks(self) -> bool:
        return self.existing.takes_ragged_masks if self.existing else self.counts_mask

    @property
    def context_arrangement(self) -> Arrangement:
        if self.heads_first:
            return Arrangement(1, self.heads, self.value_size)
        return Arrangement(1, 1, self.heads * self.value_size)

    @property
    def operands(self) -> tuple[Selection, Selection, Selection]:
        return self.query, self.key, self.value

    @property
    def outputs_its_cache(self) -> bool:
        return all(side.present for side in self.caches)

    @property
    def has_past(self) -> bool:
        return self.caches[0].past is not None

    @property
    def cache_kind(self) -> StateKind | None:
        state = self.caches[0].state
        return state.kind if state else None

    @property
    def is_static(self) -> bool:
        return self.cache_kind is StateKind.STATIC

    @property
    def rounds_blind_tokens(self) -> bool:
        """True if the values of a blind token (see `Verbatim`) depend on the provider's rounding.

        In float16, a score that is added to the lowest value survives only if the provider adds in float32.
        """
        verbatim = self.mask.verbatim
        if verbatim is None or self.mask.bias is None:
            return False
        return self.dtype == TensorProto.FLOAT16 and verbatim.averages and not verbatim.floors

    @property
    def pads_values(self) -> bool:
        return self.latent is None and self.value_size < self.head_size

    def needs_binary_mask(self, rebuilds_positions: bool) -> bool:
        counts_values = self.rotary is not None and self.rotary.binary
        return self.mask.binary or (rebuilds_positions and counts_values)
