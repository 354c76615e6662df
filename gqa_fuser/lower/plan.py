"""Choose the form of one layer. Pure: it reads a block and the settings, and changes nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from onnx import TensorProto

from gqa_fuser.analysis.signature import Signature, State, StateKind, declared_apart
from gqa_fuser.callers import Caller
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.ir.block import AttentionBlock, Mask, Rotary
from gqa_fuser.ir.settings import DEFAULT_POSITIONS, Settings
from gqa_fuser.lower.longrope import AngleChange
from gqa_fuser.lower.mask_choice import choose_reading, is_non_causal
from gqa_fuser.options import Padding
from gqa_fuser.report import Form
from gqa_fuser.runtime.gqa import AFTER_SOFTMAX, WINDOW_INCLUDES_SELF, Gqa, Lengths, has_old_window, window_size
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.releases import Version, enforceable
from gqa_fuser.runtime.targets import CPU, FEATURES, Feature

DTYPES: dict[int, Feature] = {
    TensorProto.FLOAT: Feature.FLOAT32,
    TensorProto.FLOAT16: Feature.FLOAT16,
    TensorProto.BFLOAT16: Feature.BFLOAT16,
}
_HEAD_SIZE_STEP = 8  # the kernels take multiples of this
_ROTARY_STEP = 16  # and with do_rotary, of this
_SAME_SCALE = 3e-7  # the rounding of a few float32 factors
_LARGEST_CONFIGURED = MAX_POSITIONS // 4
_PLANNED = "planned"  # in a slot that emission will fill


class History(Enum):
    """How a layer stays right if the caller edits the cache or the past mask, or brings a cache from the original."""

    SAME = auto()  # the cache is laid out as the original's
    RESTORED = auto()  # it is moved from that layout before the operator, and back after it
    UNPADDED = auto()  # it is compact, and raises on padding unless it is a shared buffer
    TRUSTED = auto()  # it is not the original's, and nothing checks it


@dataclass(frozen=True)
class Plan:
    block: AttentionBlock
    signature: Signature
    kernel: Kernel
    caller: Caller
    form: Form
    operator: Gqa[str]  # with its attributes, and with a placeholder in each slot that it uses
    oldest: Version  # the range of releases in which the target runs it correctly
    newest: Version | None
    bound_source: str | None
    notes: tuple[str, ...]
    takes_buffers: bool = False  # whether the model as a whole lets each past and its present be one
    windowed: frozenset[Tensor] = frozenset()  # the model's caches that are, or become, buffers of one window
    gives_presents: bool = True  # the node has those outputs
    history: History = History.SAME
    short_masks: Trait | None = None  # which masks the original takes that do not cover its cache
    angle_change: AngleChange | None = None  # only for a caller who takes each row to be a request of its own
    beside_padded: bool = False  # some layer of the model gives padded tokens other values
    features: tuple[Feature, ...] = ()

    @property
    def lengths(self) -> Lengths:
        return Lengths.TOKENS if self.form.padding != "any" and self.block.mask.padded else Lengths.SLOTS

    @property
    def compacts(self) -> bool:
        return self.form.padding == "compact" and self.block.mask.padded

    @property
    def trusts_mask(self) -> bool:
        """True if the mask's entries are summed as they are, since the caller writes only 0 and 1."""
        return self.form.counted and not self.caller.needs_guard("binary_mask")

    @property
    def totals_the_longest_row(self) -> bool:
        """True if total_sequence_length leaves out the mask's spare room. It would cost some providers a copy."""
        keeps_the_width = self.block.counts_mask and self.caller.is_unknown  # the presents are then as long as before
        return self.form.counted and not self.kernel.has_integers_on_device and not keeps_the_width

    @property
    def has_adapters(self) -> bool:
        """True if nodes around the operator fit the layer's mask or cache to it. They hide what each input is for."""
        return self.form.verbatim or self.block.latent is not None or self.block.pads_values

    @property
    def input_ignores_positions(self) -> bool:
        """True if the layer was a node that ignored the position ids. It is then no reference where they matter."""
        return self.block.existing is not None and self.block.existing.ignores_positions

    @property
    def keeps_later_slots(self) -> bool:
        """True if nodes put back the slots after the new tokens, which the kernel clears in a static cache."""
        return self.block.is_static and self.caller.is_unknown and self.form.guard

    @property
    def rejects_buffers(self) -> bool:
        """True if a shared buffer has to raise, though the graph could take one."""
        kernel = self.kernel
        is_unproven = kernel.can(Feature.SHARED_BUFFER) and not kernel.can(Feature.STATIC_CACHE)
        is_ambiguous = self.short_masks is Trait.EXTENDS_MASK and self.form.guard and not self.caller.shares_buffers
        return is_ambiguous or (self.history is History.RESTORED and is_unproven)

    @cached_property
    def caches_to_compare(self) -> list[State]:
        """The caches whose lengths could differ unnoticed, since the kernel takes a longer one for a shared buffer.

        One cache stands for those that are declared alike, unless the caller may feed the original otherwise.
        """
        caches = [state for state in self.signature.caches.values() if state.length == self.block.past]
        counting = [state for state in caches if state.input not in self.windowed]
        distinct = declared_apart(counting)
        is_trusted = self.takes_buffers and (self.block.counts_mask or self.caller.only_appends_in_place)
        if is_trusted or isinstance(self.block.past, int):
            return distinct
        by_layer = {state.readers or state.input: state for state in counting}  # a latent cache may show no readers
        seen = {state.readers or state.input for state in distinct}
        return distinct + [state for layer, state in by_layer.items() if layer not in seen]


def takes_query_lengths(form: Form) -> bool:
    """True if the form can have the query_seqlens input. The kernel rejects it beside causal=0 or empty keys."""
    return form.causal and not form.borrowed and not form.static_shapes


def plan_layer(block: AttentionBlock, signature: Signature, settings: Settings, config: Config) -> Plan:
    """Raises Refuse if the target cannot compute the layer."""
    block = choose_reading(block, signature, settings)
    if block.head_size % _HEAD_SIZE_STEP:
        raise Refuse(Code.HEAD_SIZE, f"the head size is {block.head_size}")
    return _Planner(block, signature, settings, config).plan()


class _Planner:
    """Starts from the node that the layer cannot do without, and adds what the target and the settings allow."""

    def __init__(self, block: AttentionBlock, signature: Signature, settings: Settings, config: Config) -> None:
        self._block = block
        self._signature = signature
        self._settings = settings
        self._kernel = settings.kernel
        self._config = config
        self._notes: list[str] = []
        self._plain = self._plain_mask()
        self._padding = self._choose_padding()
        self._operator = self._least_operator()
        self._borrows = False
        self._borrows = self._may_borrow()

    def plan(self) -> Plan:
        self._fit_captured_window()
        self._require_support()
        oldest, newest = self._fit_window()
        self._add_window_cache()
        self._add_rotary()
        rows, bound_source = self._bound()
        packed = self._packs()
        # These two would only narrow the range of releases that run the model, unless a release is named.
        if self._kernel.version:
            self._add_query_lengths()
            self._add_norms()
        self._require_some_input()
        self._pack_slots(packed)
        operator = self._operator
        form = self._settings.form(
            padding=self._padding,
            packed_qkv=packed,
            do_rotary=bool(operator.do_rotary),
            rotary_node=self._uses_rotary_node(),
            max_positions=rows,
            local_window_size=operator.local_window_size if operator.local_window_size > 0 else None,
            attention_bias=operator.attention_bias is not None,
            qk_norm=operator.q_norm_weight is not None,
            query_seqlens=operator.query_seqlens is not None,
            causal=bool(operator.causal),
            verbatim=self._block.mask.verbatim is not None,
            borrowed=self._borrows,
            window_cache=bool(operator.sliding_window_cache),
        )
        features = self._features(operator)
        needed = [*features, *self._settings.features]
        oldest = max(oldest, *map(self._since, needed))
        return Plan(
            block=self._block,
            signature=self._signature,
            kernel=self._kernel,
            caller=self._settings.caller,
            form=form,
            operator=operator,
            oldest=oldest,
            newest=newest,
            bound_source=bound_source,
            notes=tuple(self._notes),
            gives_presents=Feature.BORROWED_NO_PRESENT not in features,
            features=tuple(features),
        )

    def _since(self, feature: Feature) -> Version:
        """The oldest release for a feature. It is one later than the table's if only that keeps a wrong release out."""
        major, minor = since = self._kernel.since(feature)
        kernels = (self._kernel, *self._kernel.devices)
        # JSEP 1.20, the one kernel that gets the operator itself wrong, raises on every first step.
        befores = {each.target.features[feature].before for each in kernels if feature is not Feature.OPERATOR}
        is_wrong_before = "wrong" in befores
        is_named = since < min(each.version or since for each in kernels)
        is_harmful = is_wrong_before or feature is Feature.BORROWED_NO_PRESENT  # which crashes the process
        return (major, minor + 1) if is_harmful and is_named and enforceable(since) < since else since

    def _plain_mask(self) -> Mask | None:
        """The mask that stands in for a verbatim one where the kernel takes no bias. A guard checks that they agree."""
        mask = self._block.mask
        if mask.verbatim is None or not mask.is_causal or self._kernel.can(Feature.ATTENTION_BIAS):
            return None
        return mask.verbatim.plain

    def _choose_padding(self) -> Padding:
        bias = self._block.mask.bias
        if self._block.weights and bias is None and self._block.mask.padded and self._settings.padding != "any":
            self._notes.append("padding is any: the weights that the model outputs have a column for each padded token")
            return "any"
        if bias is None or self._plain:
            return "any" if self._block.mask.verbatim else self._settings.padding
        if self._settings.padding != "any":
            self._notes.append("padding is any: the layer's own bias needs the cache as it is, with its gaps")
        self._notes.append(f"the original mask is kept as attention_bias: {bias.reason}")
        return "any"

    def _least_operator(self) -> Gqa[str]:
        block = self._block
        mask = self._plain or block.mask
        # A window goes into the bias as well, which makes the layer right under either meaning of local_window_size.
        has_bias = self._padding == "any" and not self._plain and bool(mask.padded or mask.window or mask.bias)
        keys = None if has_bias and mask.window_skips_padding else mask.window
        has_usual_scale = math.isclose(block.scale, block.head_size**-0.5, rel_tol=_SAME_SCALE)
        return Gqa(
            query=_PLANNED,
            key=_PLANNED,
            value=_PLANNED,
            past_key=_PLANNED,
            past_value=_PLANNED,
            attention_bias=_PLANNED if has_bias else None,
            head_sink=_PLANNED if block.sinks else None,
            num_heads=block.heads,
            kv_num_heads=block.kv_heads,
            scale=0.0 if has_usual_scale else float(block.scale),
            softcap=block.softcap or 0.0,
            local_window_size=window_size(keys, old_window=False),
            qk_output=AFTER_SOFTMAX if block.weights else 0,
            causal=int(not is_non_causal(block, self._signature.new)),
        )

    def _features(self, operator: Gqa[str]) -> list[Feature]:
        block = self._block
        features = operator.features(partial_rotary=self._is_partial(), padded=True, borrowed=self._borrows)
        others = {
            Feature.BORROWED_NO_PRESENT: self._borrows and self._settings.has(Feature.BORROWED_NO_PRESENT),
            Feature.STATIC_CACHE: block.is_static,
            Feature.HALF_SHARED: block.is_static and block.pads_values,
            # Its presents are not the model's, so no caller can bind them to its pasts.
            Feature.GROWING_CACHE: block.has_past and not self._borrows and _is_rebuilt(block),
        }
        return features + [feature for feature, is_used in others.items() if is_used]

    def _may_borrow(self) -> bool:
        """True if a KV reader can take the owner's presents. Otherwise it appends to the owner's past again."""
        if not self._block.is_kv_reader:
            return False
        for feature in self._operator.features(partial_rotary=False, padded=True, borrowed=True):
            if feature in (Feature.BORROWED, Feature.BORROWED_WINDOW) and not self._kernel.can(feature):
                self._notes.append(f"the shared keys and values are copied for it: {self._kernel.why_not(feature)}")
                return False
        return True

    def _add_window_cache(self) -> None:
        block = self._block
        is_windowed = block.cache_kind is StateKind.WINDOWED
        wanted = is_windowed if self._settings.options.window_cache is None else self._settings.options.window_cache
        if not wanted or not (block.mask.window or is_windowed):
            return
        with attempt("a window-sized cache") as outcome:
            self._operator = self._with_window_cache()
        if outcome.refused and is_windowed:
            found = f"its cache is a buffer of one window, and {outcome.reason}. --no-window-cache makes it a full one"
            raise Refuse(Code.TARGET_FEATURE, found)
        if outcome.refused:
            self._notes.append(f"the cache keeps every token: {outcome.reason}")

    def _with_window_cache(self) -> Gqa[str]:
        block = self._block
        is_standard = block.has_past and block.outputs_its_cache and all(side.standard for side in block.caches)
        if not is_standard or _is_rebuilt(block) or block.has_kv_readers or isinstance(block.past, int):
            raise Refuse(Code.CACHE_UPDATE, "the operator does not have that cache to itself")
        if any(side.state and side.state.dtype != block.dtype for side in block.caches):
            raise Refuse(Code.CACHE_UPDATE, "the cache has another type than the layer")
        if block.weights:
            raise Refuse(Code.WEIGHTS_USED, "the weights that the model outputs have a column for every token")
        if self._operator.local_window_size <= 0:
            raise Refuse(Code.TARGET_FEATURE, "a window that skips padding needs --padding compact or right")
        operator = replace(self._operator, sliding_window_cache=1)
        self._require(operator)
        return operator

    def _require(self, operator: Gqa[str]) -> None:
        for feature in self._features(operator):
            if not self._kernel.can(feature):
                raise Refuse(Code.TARGET_FEATURE, self._kernel.why_not(feature))

    def _is_partial(self) -> bool:
        rotary = self._block.rotary
        return rotary is not None and rotary.dims < self._block.head_size

    def _require_support(self) -> None:
        kernel = self._kernel
        for feature in self._features(self._operator):
            if not kernel.can(feature):
                raise Refuse(Code.TARGET_FEATURE, f"the layer needs {FEATURES[feature]}, and {kernel.why_not(feature)}")
        is_float = self._block.dtype == TensorProto.FLOAT
        dtype = DTYPES[(is_float and self._settings.half_type) or self._block.dtype]
        if not kernel.accepts(dtype):
            remedy = "Pass --precision fp16" if is_float else "Export it in float32, and pass --precision fp16"
            raise UsageError(
                f"The model's attention is {dtype}, and {kernel.target.name} has no known {dtype} kernel. {remedy}. "
                "Export it in float16 instead, or choose another --target, to stay exact."
            )

    def _fit_captured_window(self) -> None:
        """Drops a window that the kernel would ignore with static shapes, if the model stays within it."""
        window = self._block.mask.window
        if not (window and self._settings.static_shapes) or self._kernel.can(Feature.CAPTURED_WINDOW):
            return
        found = self._kernel.why_not(Feature.CAPTURED_WINDOW)
        if not (self._block.rotary and self._block.rotary.positions):
            raise Refuse(Code.TARGET_FEATURE, found)
        if (self._bound()[0] or window + 1) > window:
            raise Refuse(Code.TARGET_FEATURE, f"{found}. With --max-positions {window}, no token is outside it")
        self._operator = replace(self._operator, local_window_size=window_size(None, old_window=False))
        self._notes.append(f"the window of {window} is left out, since the model takes no more tokens than that")

    def _fit_window(self) -> tuple[Version, Version | None]:
        """Write the window as the release counts it, and give the oldest and newest release that count alike."""
        any_release = self._kernel.since(Feature.OPERATOR)
        keys = self._operator.keys_seen(old_window=False)
        if keys is None or self._operator.attention_bias:
            return any_release, None
        if not has_old_window(self._kernel.version):
            return WINDOW_INCLUDES_SELF, None
        if keys == 1:
            raise Refuse(Code.TARGET_FEATURE, "a window of 1 cannot be written for onnxruntime before 1.24")
        self._operator = replace(self._operator, local_window_size=window_size(keys, old_window=True))
        major, minor = WINDOW_INCLUDES_SELF
        return any_release, (major, minor - 1)

    def _add_rotary(self) -> None:
        rotary = self._block.rotary
        if self._block.rotary_left:
            self._notes.append("rotary stays as the original nodes: its form is not proven")
        if rotary is None or not self._settings.do_rotary or self._padding == "any":
            return
        if rotary.switch and self._kernel.can(Feature.ROTARY_SWITCH):
            switch = rotary.switch
            rotary = replace(rotary, positions=switch.positions, rows=switch.long.rows, binary=switch.binary)
        with attempt("do_rotary") as outcome:
            self._operator = self._with_rotary_inside(rotary)
            self._block = replace(self._block, rotary=rotary)
        if outcome.refused:
            self._notes.append(f"rotary stays outside the node: {outcome.reason}")

    def _with_rotary_inside(self, rotary: Rotary) -> Gqa[str]:
        size = self._block.head_size
        if size % _ROTARY_STEP or rotary.dims % _ROTARY_STEP:
            found = f"do_rotary needs multiples of {_ROTARY_STEP}, and {rotary.dims} of {size} channels turn"
            raise Refuse(Code.HEAD_SIZE, found)
        if not rotary.positions:
            raise Refuse(Code.TARGET_FEATURE, f"no table can hold the angles ({rotary.varies})")
        is_compact = self._padding == "compact" and self._block.mask.padded
        if is_compact and rotary.positions == "slots" and not self._settings.options.do_rotary:
            found = "the model counts padding among its positions, and the kernel does not. --do-rotary moves it in"
            raise Refuse(Code.TARGET_FEATURE, f"{found}, and then padding before a token raises")
        operator = replace(self._operator, do_rotary=1, rotary_interleaved=int(rotary.interleaved))
        self._require(operator)
        return operator

    def _uses_rotary_node(self) -> bool:
        if self._block.rotary is None or self._operator.do_rotary:
            return False
        return self._kernel.can(Feature.ROTARY_NODE_PARTIAL if self._is_partial() else Feature.ROTARY_NODE)

    def _bound(self) -> tuple[int | None, str | None]:
        """The rows of the rotary table, if there is to be one, and where that number comes from."""
        rotary = self._block.rotary
        asked = self._settings.options.max_positions
        if rotary is None:
            return None, None
        if not rotary.positions:
            if asked:
                self._notes.append(
                    f"--max-positions does not apply, since no table can hold the angles: {rotary.varies}"
                )
            return None, None
        if asked and asked <= (rotary.rows or asked):
            return asked, "--max-positions"
        if rotary.rows:
            return rotary.rows, "the graph's own table"
        # On the CPU, the graph's own angles for each step are as fast as a table, and have no bound.
        # But not every mask that genai passes lets the graph count its positions.
        counts_itself = self._settings.caller.counts_mask and self._padding == "right" and rotary.positions != "input"
        if self._kernel.target is CPU and not self._operator.do_rotary and not counts_itself:
            return None, None
        return self._configured_bound()

    def _configured_bound(self) -> tuple[int, str]:
        self._config.require_readable()
        configured = self._config.max_positions
        if not configured:
            return DEFAULT_POSITIONS, "the default"
        if configured > _LARGEST_CONFIGURED:
            return _LARGEST_CONFIGURED, "config.json, capped"
        return configured + self._settings.spare_positions, "config.json"

    def _packs(self) -> bool:
        if not self._settings.packed_qkv or self._block.is_kv_reader or self._block.latent:
            return False
        with attempt("to pack Q, K and V") as outcome:
            _require_packable(self._block)
        if outcome.refused:
            self._notes.append(f"Q, K and V are left apart: {outcome.reason}")
        return not outcome.refused

    def _add_query_lengths(self) -> None:
        is_taken = self._operator.causal and not self._borrows and not self._settings.static_shapes

        if self._kernel.can(Feature.QUERY_SEQLENS) and self._block.has_past and is_taken:
            self._operator = replace(self._operator, query_seqlens=_PLANNED)

    def _require_some_input(self) -> None:
        """Refuses a model whose fixed sizes make every step a chunk for a batch, if the kernel takes no such step."""
        sizes = (self._signature.batch, self._signature.new, self._block.past)
        batch, new, past = (size if isinstance(size, int) else 0 for size in sizes)
        takes_them = self._operator.query_seqlens or self._kernel.can(Feature.BATCH_CHUNK)
        if batch > 1 and new > 1 and past > 0 and not takes_them:
            found = f"every step has {batch} rows of {new} tokens after a past"
            raise Refuse(Code.TARGET_FEATURE, f"{found}, and {self._kernel.why_not(Feature.BATCH_CHUNK)}")

    def _add_norms(self) -> None:
        if not (self._block.norms and self._operator.do_rotary and self._kernel.can(Feature.QK_NORM)):
            return
        query, key = self._block.norms
        if query.epsilon != key.epsilon or self._block.is_kv_reader:
            return
        self._block = replace(self._block, query=query.source, key=key.source)
        self._operator = replace(
            self._operator, q_norm_weight=_PLANNED, k_norm_weight=_PLANNED, qk_norm_epsilon=query.epsilon
        )

    def _pack_slots(self, packed: bool) -> None:
        """Gives the node one packed input, if nothing has to be done to the queries and keys before it."""
        rotates_outside = self._block.rotary is not None and not self._operator.do_rotary
        if packed and not rotates_outside and not self._operator.q_norm_weight and not self._block.pads_values:
            self._operator = replace(self._operator, key=None, value=None)


def _is_rebuilt(block: AttentionBlock) -> bool:
    """True if the operator's cache holds more, or less, than the model's."""
    is_inner = any(side.state and side.past and side.past.tensor is not side.state.input for side in block.caches)
    is_other = block.cache_kind is StateKind.TRIMMED or block.pads_values or block.latent is not None
    return is_inner or is_other or block.is_kv_reader


def _require_packable(block: AttentionBlock) -> None:
    projections = block.projections
    if len({operand.tensor for operand in block.operands}) == 1:
        return
    if not projections:
        raise Refuse(Code.NO_MATCH, "they are not plain projections with constant weights")
    if len({projection.input for projection in projections}) > 1:
        raise Refuse(Code.NO_MATCH, "they are projections of different tensors")
    if len({projection.recipe for projection in projections}) > 1:
        raise Refuse(Code.NO_MATCH, "their projections differ in quantization or in having a bias")
