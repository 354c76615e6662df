"""The calls on which a model that has lost GroupQueryAttention has to raise, and the nodes that see to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.decompositions.existing_gqa import ExistingGqa, padded_token_guards
from gqa_fuser.decompositions.export_formula import has_export_masks
from gqa_fuser.decompositions.inlining import MASK_WIDTH
from gqa_fuser.emit.guards import PROMPT_POSITIONS_MESSAGE, ViolationCounts
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.graph.assertion import Assertions, guard_name
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.report import Restriction
from gqa_fuser.runtime.gqa import Gqa, Lengths

SHARED_BUFFER = Restriction("shared_buffer", "each past must hold just the tokens so far, so no buffer can be shared")
PADDED_STATE = Restriction("padded_state", "no row may be padded: a recurrent state would take in other padded tokens")
NEW_PADDING = Restriction(
    "new_padding", "after a past, no new token may be padding, so genai's Engine takes requests of one length"
)
PROMPT_POSITIONS = Restriction("prompt_positions", PROMPT_POSITIONS_MESSAGE)
# What the input's guards checked, and the standard nodes still count on.
_INHERITED = ("binary_mask", "cache_lengths", "max_positions")
# Of a model whose guards all stay: those that are listed anyway, and those that only the kernel had.
_NOT_KEPT = ("mask_width", "new_padding", "batch_chunk", "short_table", "growing_cache", "release")


def restrictions(facts: Facts, replaced: Sequence[ExistingGqa], keeps_guards: bool) -> Iterator[Restriction]:
    signature = facts.signature
    if signature.mask and not signature.static:  # the repaired dimensions say so, and a runtime may rely on them
        yield MASK_WIDTH
    if replaced and signature.mask and signature.caches:  # only a mask can tell the kernel that a cache has spare slots
        yield SHARED_BUFFER
    yield from dict.fromkeys(
        each for layer in replaced for each in (*_new(facts, layer), *_inherited(facts), *_carried(facts, layer))
    )
    record = facts.fusion
    kept = record.restrictions if record and replaced and keeps_guards else ()
    yield from (each for each in kept if each.enforced and each.code not in (*_INHERITED, *_NOT_KEPT))


def _new(facts: Facts, layer: ExistingGqa) -> Iterator[Restriction]:
    """The restrictions on calls that the input served, and for which standard nodes would give other values."""
    if carries_padding(facts):
        yield PADDED_STATE
    if layer.takes_ragged_masks and not layer.counts_mask:  # the export that it came from hid those tokens
        yield NEW_PADDING
    if layer.reads_one_position:
        yield PROMPT_POSITIONS


def _inherited(facts: Facts) -> Iterator[Restriction]:
    record = facts.fusion
    for each in record.restrictions if record else ():
        if each.code in _INHERITED:
            yield Restriction(each.code, each.message)


def _carried(facts: Facts, layer: ExistingGqa) -> Iterator[Restriction]:
    """The layer's restrictions whose guards stay as they are, since standard nodes would differ from the export too."""
    if facts.fusion is None or layer.record is None:
        return
    # In float16, what a token that sees no key gets depends on where the provider rounds.
    is_as_exported = (
        facts[layer.node.output].dtype != TensorProto.FLOAT16 and layer.keeps_padded_tokens and has_export_masks(facts)
    )
    codes = {
        "one_token",
        "write_slots",
        *(() if is_as_exported else padded_token_guards(layer.record, facts.signature)),
    }
    for each in facts.fusion.restrictions:
        if each.code in codes and layer.faults(each.code):
            yield Restriction(each.code, each.message)


def _lookup(b: Builder, faults: Argument, restriction: Restriction) -> str:
    """A zero, which cannot be computed if the count of faults is positive."""
    return b.op("Gather", [0], faults, label=f"[{restriction.code}]: {restriction.message}")


def carries_padding(facts: Facts) -> bool:
    """True if padded tokens may reach a recurrent state unguarded. Only another tool writes such a model."""
    signature = facts.signature
    is_recurrent = any(state.kind is StateKind.RECURRENT for state in signature.states)
    return is_recurrent and signature.mask is not None and facts.fusion is None


class Guards:
    """Builds the guards for the layers of one scope."""

    def __init__(self, inputs: StepInputs, keeps_all: bool) -> None:
        """With `keeps_all`, every guard that the operator had still runs."""
        self._inputs = inputs
        self._keeps_all = keeps_all
        self._counts = ViolationCounts(inputs)
        self._assertions = Assertions(inputs.b)
        self._added: set[str] = set()  # the zeros that some layer's output waits for already

    def passed(self, number: str, layer: ExistingGqa) -> str:
        """The same int64 scalar, unless the step breaks one of the layer's restrictions."""
        facts = self._inputs.facts
        b = self._inputs.b
        for each in _new(facts, layer):
            number = self._assertions.check(number, self._count(each, layer), guard_name(each.code, each.message))
        if self._keeps_all:
            lengths_b = b.cast(Gqa.read(layer.node).seqlens_k, TensorProto.INT64)
            return b.op("Add", number, b.op("Mul", b.op("ReduceSum", lengths_b, keepdims=0), 0))
        # The input raised on these too. A lookup past a table's end is enough, and needs no shape from a value.
        for each in _inherited(facts):
            if self._applies(each, layer):
                number = b.op("Add", number, _lookup(b, self._count(each, layer), each))
        return number

    def _applies(self, restriction: Restriction, layer: ExistingGqa) -> bool:
        """True if one of the model's restrictions is this layer's too, and a step can break it.

        Counted positions cannot be negative, and a branch without a cache takes pasts of any length.
        """
        if layer.record and layer.record.guards and not layer.was_guarded(restriction.code):
            return False
        if restriction.code == "cache_lengths":
            return bool(self._inputs.past != 0)
        return restriction.code != "max_positions" or self._inputs.signature.positions is not None

    def after(self, context: str, layer: ExistingGqa, has_passed: bool) -> str:
        """The layer's output, unless the step trips a guard that the input had and the standard nodes still need.

        A layer with the export's own mask has not called `passed`, so its other guards go here too. They are outside
        the attention formula, where a later `fuse` leaves them.
        """
        inputs = self._inputs
        b = inputs.b
        zeros = [] if has_passed else [*self._width_check(), self.passed(b.argument(0), layer)]
        for each in () if self._keeps_all else _carried(inputs.facts, layer):
            if faults := layer.faults(each.code):
                zeros.append(_lookup(b, faults, each))
        for zero in [each for each in zeros if each not in self._added and each != b.argument(0)]:
            self._added.add(zero)
            context = b.op("Add", context, b.cast(zero, inputs.facts[layer.node.output].dtype))
        return context

    def _width_check(self) -> Iterator[str]:
        """Checks the mask's width against the cache. The export's nodes now take the past's length from it."""
        inputs = self._inputs
        if inputs.signature.ruler and inputs.facts.fusion and inputs.facts.fusion.restricts(MASK_WIDTH.code):
            yield _lookup(inputs.b, self._counts.unequal(inputs.width, inputs.size(inputs.total)), MASK_WIDTH)

    def _count(self, restriction: Restriction, layer: ExistingGqa) -> str:
        counts = self._counts
        inputs = self._inputs
        if restriction == PADDED_STATE:
            return counts.zeros()
        if restriction == NEW_PADDING:
            return counts.new_padding()
        if restriction == PROMPT_POSITIONS:
            return counts.prompt_positions(Gqa.read(layer.node).position_ids)
        if restriction.code == "binary_mask":
            return counts.non_binary_entries()
        if restriction.code == "cache_lengths":
            caches = inputs.signature.caches.values()
            by_layer = {state.readers: state.input for state in caches if state.length == inputs.signature.past}
            return counts.unequal_lengths(list(by_layer.values()))
        record = inputs.facts.fusion
        assert record and record.max_positions
        is_verbatim = bool(layer.record and layer.record.form and layer.record.form.verbatim)
        skips_padding = inputs.signature.mask is not None and not is_verbatim
        return counts.outside(inputs.positions_bs("input", skips_padding), record.max_positions)


def warnings(replaced: Sequence[ExistingGqa]) -> Iterator[str]:
    if any(each.lengths is Lengths.TOKENS and not each.assertions for each in replaced):
        yield "The input is wrong on left padding, which it only counts. The result hides those tokens, and is right."
