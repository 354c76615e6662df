"""Classify a layer's attention mask, by sending scores of zero through the nodes that apply it.

A bias that is proven to be just causality, padding and a window is rebuilt. Any other that is causal is kept, for the
operator's attention_bias input. One that is not causal, or that belongs to a cache without a slot for each token so
far, is kept verbatim.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.analysis.signature import State, StateKind
from gqa_fuser.analysis.size import clamps
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.ops import MOVES
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import HIDDEN, Bias, Mask, Verbatim
from gqa_fuser.lift.context import Context, fill_value
from gqa_fuser.lift.product import Rows
from gqa_fuser.lift.scores import REPLACING, Scores, common_factor
from gqa_fuser.lift.verbatim_mask import VerbatimProbe
from gqa_fuser.lift.visibility import SeenBias, is_edge_of_window
from gqa_fuser.probe import evidence
from gqa_fuser.probe.audit import SMALL, landmarks
from gqa_fuser.probe.audited import GUARDED, MASK
from gqa_fuser.probe.step import Step, at_runnable_steps

_logger = logging.getLogger(__name__)

_BEYOND_WINDOW = 9  # past tokens outside a window, so that its edge lies well inside the step
_CHUNK = 3  # new tokens in a step near a window's edge: a few, since the bias has new * total elements
_MAX_PROMPT = 1024  # the bias of a prompt grows with the square of its length
_AROUND_LANDMARK = 3  # tokens on each side of a position at which a kept bias might change
_MAX_LANDMARKS = 8  # bounds the work. The farthest are probed, since the ordinary steps cover the nearest
_MAX_REVALUED_STEPS = 8  # bounds the work. The first steps have a prompt and one token, with every kind of padding
_LARGE_SCORE = 1e3  # beyond any real score, and well short of a value that hides a key


@dataclass(frozen=True)
class _CacheDemands:
    """What the kind of a layer's cache demands of its mask."""

    verbatim: bool
    is_static: bool
    window: int | None


def read_mask(context: Context, scores: Scores, rows: Rows, dtype: int, cache: State | None, verbatim: bool) -> Mask:
    """Recognise biased = unbiased + bias, and describe the bias as a `Mask`."""
    kind = cache.kind if cache else None
    demands = _CacheDemands(
        verbatim=verbatim or kind in (StateKind.STATIC, StateKind.TRIMMED),
        is_static=kind is StateKind.STATIC,
        window=_window_of(context, cache) if cache and kind is StateKind.TRIMMED else None,
    )
    key = ("mask", context.fingerprint([scores.biased], [scores.unbiased]), rows, dtype, demands, scores.sinks is None)
    mask = context.once(key, lambda: _classify(context, scores, rows, dtype, demands))
    if mask.bias and mask.bias.wide and scores.sinks and dtype in HALVES:
        found = "the bias is added in float32, and beside sinks it cannot be shifted to fit half precision"
        raise Refuse(Code.PRECISION, found)
    _logger.debug(
        "mask: '%s' is causal: %s, hides padding: %s, window: %s, kept as a bias: %s",
        scores.biased.name,
        mask.is_causal,
        mask.padded,
        mask.window,
        mask.bias is not None,
    )
    return mask


def _window_of(context: Context, trimmed: State) -> int | None:
    """The sliding window that a trimmed cache suggests: one more than the tokens that it keeps."""
    shape = context.facts[trimmed.output].shape if trimmed.output else None
    length = shape[context.signature.time_axis(trimmed.input)] if shape else None
    return None if length is None else max((limit + 1 for _, limit in clamps(length)), default=None)


def _classify(context: Context, scores: Scores, rows: Rows, dtype: int, demands: _CacheDemands) -> Mask:
    if context.signature.entry and not scores.biasing:  # there is nothing to probe, and thousands of tokens
        return _as_verbatim(context, scores, rows, Verbatim.without_a_mask(dtype))
    own = VerbatimProbe(context, scores, rows, demands.is_static)
    if demands.verbatim or own.score_mask:
        return _as_verbatim(context, scores, rows, own.read(dtype, demands.window))
    try:
        mask = _MaskProbe(context, scores, rows).classify()
    except Refuse as refuse:
        if refuse.code is not Code.NOT_CAUSAL:
            raise
        evidence.offer(f"'{scores.biased.name}' is not causal: {refuse.found}.", cut=context.evaluator.last_run)
        with attempt(f"'{scores.biased.name}' as it is, causal or not"):
            found = own.read(dtype)
            # Only a mask in which 0 shows a token explains why a causal layer did not seem so.
            found = replace(found, causal=found.causal and not found.hides_zeros, why_not=refuse.found)
            return _as_verbatim(context, scores, rows, found)
        raise
    opener = own.opened_by() if mask.bias else None
    return replace(mask, opened_by=opener.name) if opener else mask


def _as_verbatim(context: Context, scores: Scores, rows: Rows, verbatim: Verbatim) -> Mask:
    if scores.biasing and not rows.heads_first:
        raise Refuse(Code.SCORE_FUNCTION, "the mask is unusual, and so is the order of the scores")
    bias = _own_bias(context, scores, "it is taken as the graph computes it") if scores.biasing else None
    return Mask(padded=False, bias=bias, verbatim=verbatim)


def _own_bias(context: Context, scores: Scores, reason: str) -> Bias:
    wide = any(_adds_wide_values(context, node) for node in scores.biasing)
    return Bias(scores.unbiased, scores.biasing, reason, wide)


class _MaskProbe:
    def __init__(self, context: Context, scores: Scores, rows: Rows) -> None:
        self._context = context
        self._scores = scores
        self._rows = rows
        self._dims = context.dims(scores.unbiased)
        # What these runs show is enough for a bias that is kept. One that is rebuilt needs the audit in `_as_plain`.
        self._probe = context.probe(GUARDED, [scores.biased], [scores.unbiased])
        self.cut = self._probe.cut

    def classify(self) -> Mask:
        seen = self._observe(self._context.padded_steps())
        if not seen:
            raise Refuse(Code.PROBE_FAILED, "the mask cannot be computed at any of the sizes that were tried")
        mask = Mask(padded=self._reads_mask_input())
        if mask.padded and any(bias.groups_zeros() for bias in seen):
            raise Refuse(Code.NOT_CAUSAL, "tokens attend to each other where the mask is 0, so that is no padding")
        if not all(bias.is_causal(mask.padded) for bias in seen):
            is_for_one_token = self._may_be_for_one_token(seen)
            seen = _of_single_tokens(seen)
            if not seen or not is_for_one_token:
                raise Refuse(Code.NOT_CAUSAL, "a token can attend to later tokens, or to none")
            _logger.debug("mask: not causal, so the graph is taken to be for one new token")
            mask = replace(mask, single_token=True)
        self._require_additive(seen)
        with attempt(f"'{self._scores.biased.name}' as no more than causality, padding and a window") as plain:
            return self._as_plain(mask, seen)
        return self._as_bias(mask, seen, plain.reason)

    def _reads_mask_input(self) -> bool:
        context = self._context
        inputs = [tensor for tensor in self.cut.fed if tensor.is_input]
        return any(context.signature.mask in context.facts.reads(tensor) for tensor in inputs)

    def _may_be_for_one_token(self, seen: list[SeenBias]) -> bool:
        """True if a cached step may lack a causal mask only because it was traced for one new token.

        That is plausible in a branch of a merged decoder, or where the mask hides nothing but padding.
        """
        context = self._context
        owner = context.scope.owner
        while owner and owner.input(0) is not context.signature.branch:
            owner = owner.scope.owner
        only_padding = all(bias.shows_every_token(self._reads_mask_input()) for bias in seen)
        return context.past != 0 and (owner is not None or only_padding)

    def _observe(self, steps: Iterable[Step]) -> list[SeenBias]:
        """The bias at each of these steps that the model can run."""
        return at_runnable_steps("the mask", steps, self._run)

    def _run(self, step: Step) -> SeenBias:
        return SeenBias(step, self._biased(step, 0))

    def _biased(self, step: Step, score: float) -> Array:
        """The masked scores as [batch, heads, new, total], when every score has this value."""
        scores = np.full(step.shape(self._dims), score, np.float32)
        (biased,) = self._probe.run(step, {self._scores.unbiased: scores})
        if biased.size != scores.size:
            raise Refuse(Code.LAYOUT, "the mask changes the number of scores")
        return self._rows.split(biased.reshape(-1, step.total), step)

    def _require_additive(self, seen: list[SeenBias]) -> None:
        """Refuse a mask that replaces or clips the scores of visible keys. Scores of zero alone would not show that."""
        nodes = self._scores.biasing
        if REPLACING.isdisjoint(node.op for node in nodes):
            return
        factor = common_factor(self._context, nodes)
        for bias in seen:
            for score in (-_LARGE_SCORE, _LARGE_SCORE):
                if not bias.is_added_to(np.array(score * factor), self._biased(bias.step, score)):
                    raise Refuse(Code.SCORE_FUNCTION, "the scores of keys that are not hidden are replaced or clipped")

    def _as_plain(self, mask: Mask, seen: list[SeenBias]) -> Mask:
        """Prove that the bias is only causality, padding and a window at every size, and return that mask."""
        distances = self._context.probe(MASK, [self._scores.biased], [self._scores.unbiased]).proof
        farthest = max(distances, default=SMALL)
        if farthest + _BEYOND_WINDOW > MAX_POSITIONS:
            raise Refuse(Code.NO_MATCH, "its window is too long to probe")
        if distances:
            seen = seen + self._observe_around(farthest, mask)
        longest_unpadded = max(seen, key=lambda bias: (bias.step.mask.all(), bias.step.total))
        window = longest_unpadded.last_token_window()
        if not all(is_edge_of_window(distance, window) for distance in distances):
            raise Refuse(Code.NO_MATCH, f"it changes at a distance of {farthest}, but not as a window does")
        mask = _matching(replace(mask, window=window), seen)
        binary = mask.padded and not self._takes_any_value(mask, seen)
        return replace(mask, binary=binary)

    def _observe_around(self, distance: int, mask: Mask) -> list[SeenBias]:
        """Probe around a window's edge: one token, a chunk and a prompt beyond it, and a chunk that ends at it."""
        beyond = distance + _BEYOND_WINDOW
        sizes = (
            (2, 1, beyond),
            (2, _CHUNK, beyond),
            (1, min(beyond, _MAX_PROMPT), 0),
            (1, _CHUNK, distance - _CHUNK),
        )
        seen = self._observe(self._context.padded_steps(sizes))
        if mask.single_token:
            seen = _of_single_tokens(seen)
        if not any(bias.step.total > distance for bias in seen):
            raise Refuse(Code.NO_MATCH, f"it changes at a distance of {distance}, where it cannot be computed")
        self._require_additive(seen)
        return seen

    def _takes_any_value(self, mask: Mask, seen: list[SeenBias]) -> bool:
        """Whether every value of the mask input other than 0 means the same as 1."""
        steps = [bias.step.revalued() for bias in seen[:_MAX_REVALUED_STEPS]]
        revalued = self._observe(steps)
        return len(revalued) == len(steps) and all(bias.matches(mask) for bias in revalued)

    def _ignores_values(self, seen: list[SeenBias]) -> bool:
        """True if a kept bias hides the same keys when the mask input has other nonzero values in place of 1."""
        usual = seen[:_MAX_REVALUED_STEPS]
        revalued = self._observe(bias.step.revalued() for bias in usual)
        if len(revalued) < len(usual):
            return False
        return all(
            np.array_equal(a.bias_bhst <= HIDDEN, b.bias_bhst <= HIDDEN) for a, b in zip(usual, revalued, strict=True)
        )

    def _as_bias(self, mask: Mask, seen: list[SeenBias], reason: str) -> Mask:
        """Keep the graph's own bias. It must be causal at far positions too, and hide padding if it reads the mask."""
        if not self._rows.heads_first:
            raise Refuse(Code.SCORE_FUNCTION, f"the mask is unusual ({reason}), and so is the order of the scores")
        far = self._observe(self._steps_at_landmarks(mask))
        self._require_additive(far)
        for each in far:
            if not each.is_causal(mask.padded):
                position = each.step.past + _AROUND_LANDMARK
                raise Refuse(Code.NOT_CAUSAL, f"near position {position} a token can attend to later tokens")
        if mask.padded and not all(bias.hides_padding() for bias in seen):
            found = "the layer reads the mask, but tokens can still attend to padding"
            raise Refuse(Code.PADDING_LEAK, found)
        bias = _own_bias(self._context, self._scores, reason)
        return replace(mask, bias=bias, binary=mask.padded and not self._ignores_values(seen))

    def _steps_at_landmarks(self, mask: Mask) -> list[Step]:
        reachable = sorted(landmark for landmark in landmarks(self.cut) if landmark < MAX_POSITIONS)
        new = 1 if mask.single_token else 2 * _AROUND_LANDMARK
        return [self._context.step(1, new, landmark - _AROUND_LANDMARK) for landmark in reachable[-_MAX_LANDMARKS:]]


def _adds_wide_values(context: Context, node: Node) -> bool:
    if node.op not in ("Add", "Sub"):
        return False
    terms = [tensor for tensor in node.reads if not context.facts.is_data(tensor)]
    return not all(_fits_half_precision(context, term) for term in terms)


def _fits_half_precision(context: Context, tensor: Tensor) -> bool:
    """True if the tensor is a copy of half-precision values, or only chooses between 0 and hiding a key."""
    facts = context.facts
    while facts[tensor].dtype not in HALVES:
        node = tensor.producer
        if node is None:
            return False
        if node.op == "Where":
            values = [fill_value(facts, choice) for choice in node.reads[1:]]
            return all(value is not None and (value == 0 or value <= HIDDEN) for value in values)
        if node.op not in MOVES or node.op == "Concat":
            return False
        tensor = node.required(0)
    return True


def _of_single_tokens(seen: list[SeenBias]) -> list[SeenBias]:
    return [bias for bias in seen if bias.step.new == 1]


def _matching(mask: Mask, seen: list[SeenBias]) -> Mask:
    """The variant of the mask, with a window that counts padding or one that skips it, that fits every observation."""
    candidates = [mask]
    if mask.window and mask.padded:
        candidates.append(replace(mask, window_skips_padding=True))
    for candidate in candidates:
        if all(bias.matches(candidate) for bias in seen):
            return candidate
    raise Refuse(Code.NO_MATCH, "it is more than a causal mask with padding and a window")
