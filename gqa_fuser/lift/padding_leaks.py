"""Find the layers whose padded tokens may be read by a later node.

The operator gives padded tokens other values than the original did. That is exact only if those values reach no
unpadded token. `analysis/tokenwise` follows them through the graph, and the probes here answer its questions about
masks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.analysis.signature import StateKind, lengths_in
from gqa_fuser.analysis.tensor_info import Shape
from gqa_fuser.analysis.tokenwise import Mark, Place, Span, find_leaks, tokens_in
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.ops import RESHAPES
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.block import HIDDEN, AttentionBlock
from gqa_fuser.lift.context import Context, fill_value
from gqa_fuser.lift.scores import follow_logits
from gqa_fuser.probe.audited import CLEARING, LANDMARKS, Audit, Probe, fingerprint_of
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import MASK_SIZES, Step, at_runnable_steps

_MAX_LANDMARKS = 4  # bounds the work. The farthest are probed, since the ordinary steps cover the nearest
_AROUND_LANDMARK = 4  # new tokens in a step that probes a landmark
_SIZES = (*MASK_SIZES, (1, 5, 0))  # some models clear the padding only in a batch

_Test = Callable[[Probe[set[int]], Step], bool]


def find_padding_leaks(
    evaluator: Evaluator, contexts: Mapping[Node, Context], blocks: Mapping[Node, AttentionBlock]
) -> dict[Node, str]:
    """The reason for each block whose padded tokens may matter. `contexts` has every anchor, lifted or not."""
    padded = {anchor: block for anchor, block in blocks.items() if block.mask.padded}
    rounded = {anchor: block for anchor, block in blocks.items() if block.rounds_blind_tokens}
    # These layers have the restriction that no token attends to a blind one, so a verbatim mask counts as hiding.
    hiding = {*padded, *(anchor for anchor, block in blocks.items() if block.mask.verbatim)}
    return _leaks(evaluator, contexts, padded, set(padded)) | _leaks(evaluator, contexts, rounded, hiding)


def _leaks(
    evaluator: Evaluator, contexts: Mapping[Node, Context], padded: Mapping[Node, AttentionBlock], hiding: set[Node]
) -> dict[Node, str]:
    if not padded:
        return {}
    sites = []
    for anchor, context in contexts.items():
        with attempt(f"the way of the scores through '{anchor.label}'"):
            sites.append(read_mask_site(context, anchor, proven=anchor in hiding))
    sources = {}
    found = {}
    for anchor, block in padded.items():
        with attempt(f"the token axis of '{block.context.name}'") as outcome:
            sources[block.context] = _tokens_of(contexts[anchor], block)
        if outcome.refused:
            found[anchor] = f"padded tokens cannot be followed from '{block.context.name}': it {outcome.reason}"
    used = next(iter(contexts.values())).decomposed.used
    leaks = find_leaks(evaluator.facts, ProbedMasking(evaluator, sites), sources, used)
    for anchor, block in padded.items():
        # A branch without a cache also changes the padded keys and values that it writes for the other branch.
        written = evaluator.facts.signature.caches if block.scope.owner and not block.has_past else ()
        reasons = [leaks[tensor] for tensor in (block.context, *written) if tensor in leaks]
        if reasons:
            found[anchor] = reasons[0]
    return found


def _tokens_of(context: Context, block: AttentionBlock) -> Mark:
    inner = block.value_size if block.heads_first else block.heads * block.value_size
    return tokens_in(context.dims(block.context), context.signature.batch, context.signature.new, inner)


def read_mask_site(context: Context, anchor: Node, proven: bool) -> MaskSite:
    """Find where a layer, lifted or not, adds its mask to its scores."""
    if anchor.op not in ("Softmax", "LogSoftmax", "Exp"):
        raise Refuse(Code.PADDING_LEAK, f"{anchor.op} adds a bias of its own")
    logits = follow_logits(context, anchor)
    unbiased = logits.biased
    biasing = []
    for node in reversed(logits.steps):
        if not _only_adds(context, node):
            break
        biasing.append(node)
        (unbiased,) = context.facts.data_inputs(node)
    dims = context.dims(logits.biased)
    if anchor.op != "Exp" and anchor.get("axis", -1) not in (-1, len(context.dims(anchor.output)) - 1):
        raise Refuse(Code.PADDING_LEAK, "it is not over the last axis")
    weights = _weights(context, anchor)
    if not proven:
        weights = [tensor for tensor in weights if (context.facts[tensor].shape or ())[-1:] == dims[-1:]]
    return MaskSite(anchor.scope, unbiased, logits.biased, tuple(biasing), dims, frozenset(weights), proven)


def _only_adds(context: Context, node: Node) -> bool:
    """True if running the node on scores of 0 shows which keys it hides for any scores."""
    facts = context.facts
    if node.op == "Where":
        return not facts.is_data(node.required(0))
    if node.op in ("Sub", "Max", "Clip"):
        return facts.is_data(node.required(0))
    return node.op == "Add" or node.op in RESHAPES or (context.factor(node) or 0) > 0


def _weights(context: Context, anchor: Node) -> list[Tensor]:
    """The attention weights and the later tensors that are still 0 for a hidden key."""
    found = [anchor.output]
    if anchor.op == "LogSoftmax":
        found = [node.output for node in context.users(anchor.output) if node.op == "Exp"]
    for tensor in found:
        found += [node.output for node in context.users(tensor) if _keeps_zeros(context, node, tensor)]
    return found


def _keeps_zeros(context: Context, node: Node, weights: Tensor) -> bool:
    facts = context.facts
    if node.op == "Where":
        others = [tensor for tensor in node.reads[1:] if tensor is not weights]
        return len(others) == 1 and fill_value(facts, others[0]) == 0
    if node.op == "Slice":
        ranges = facts.slices(node)
        return bool(ranges) and all(start == 0 and step == 1 for _, start, _, step in ranges)
    if node.op == "Mul":
        return True
    return node.op in RESHAPES | {"Div", "Dropout"} and node.input(0) is weights


@dataclass(frozen=True)
class MaskSite:
    """Where a layer applies its mask: biased = unbiased + bias. A key that the bias hides has 0 in `weights`."""

    scope: Scope
    unbiased: Tensor
    biased: Tensor
    biasing: tuple[Node, ...]  # the nodes from `unbiased` to `biased`
    dims: Shape  # the shape of `biased`, with the keys last
    weights: frozenset[Tensor]
    proven: bool  # lifting has shown that the bias hides the padding


class ProbedMasking:
    """Implements `tokenwise.Masking` by running the graph's masks. Layers that are built alike share one answer."""

    def __init__(self, evaluator: Evaluator, sites: list[MaskSite]) -> None:
        self._evaluator = evaluator
        self._facts = evaluator.facts
        self._sites = {site.biased: site for site in sites}
        self._biasing = {node for site in sites for node in site.biasing}
        self._weights: set[Tensor] = set()
        self._answers: dict[Hashable, bool] = {}

    def is_at_padding(self, node: Node, tensor: Tensor, truth: bool, mark: Mark, dims: Shape) -> bool:
        facts = self._facts
        if node in self._biasing:  # a padded query that sees nothing still averages all values, padded ones too
            return False
        if mark.span is not Span.LATEST or facts.is_data(tensor) or facts.signature.mask not in facts.reads(tensor):
            return False

        def holds(probe: Probe[set[int]], step: Step) -> bool:
            (values,) = probe.run(step)
            wrong = (values != 0) != truth
            return not (wrong & _padding(mark, dims, step)).any()

        key = (fingerprint_of(self._evaluator, node.scope, [tensor]), truth, mark, dims)
        if key not in self._answers:
            what = f"'{tensor.name}' as clearing the padding"
            self._answers[key] = self._always(what, CLEARING, node.scope, tensor, [], holds)
        return self._answers[key]

    def after_hiding(self, tensor: Tensor, marks: frozenset[Mark]) -> frozenset[Mark]:
        site = self._sites.get(tensor)
        if site is None:
            return marks
        last = len(site.dims) - 1
        of_keys = {mark for mark in marks if mark.span is Span.LATEST and mark.fills(last, site.dims)}
        rows = {mark.batch for mark in marks}
        if len(rows) != 1 or not (site.proven or self._hides(site, marks - of_keys, rows.pop())):
            return marks
        self._weights |= site.weights
        return marks - of_keys

    def weighs_no_padding(self, tensor: Tensor) -> bool:
        return tensor in self._weights

    def hides_keys(self, layer: Node) -> bool:
        """Always false: each fused attention node that could be read has been decomposed by now."""
        return False

    def bias_hides(self, scope: Scope, bias_bhst: Tensor) -> bool:
        """Whether a bias lets each unpadded query see some key, and no padded one."""

        def holds(probe: Probe[set[int]], step: Step) -> bool:
            seen_bhst = ~(probe.run(step)[0] <= HIDDEN)
            wrong_bhst = (seen_bhst & (step.mask == 0)[:, None, None]) | ~seen_bhst.any(axis=-1, keepdims=True)
            return not (wrong_bhst & step.valid[:, None, :, None]).any()

        if (self._facts[bias_bhst].shape or ())[2:] != (self._facts.signature.new, self._facts.signature.total):
            return False
        key = fingerprint_of(self._evaluator, scope, [bias_bhst])
        if key not in self._answers:
            what = f"'{bias_bhst.name}' as hiding the padding"
            self._answers[key] = self._always(what, LANDMARKS, scope, bias_bhst, [], holds)
        return self._answers[key]

    def _hides(self, site: MaskSite, of_queries: frozenset[Mark], rows: Place | None) -> bool:
        """Whether each unpadded query sees some key, and no padded one."""
        dims = site.dims
        last = len(dims) - 1
        keys = Mark(Span.LATEST, rows, Place(last, 1, dims[last]))
        queries = next(iter(of_queries), Mark(Span.LATEST, rows, Place(last - 1, 1, self._facts.signature.new)))
        if len(of_queries) > 1 or queries.span is not Span.LATEST:
            return False

        def holds(probe: Probe[set[int]], step: Step) -> bool:
            zeros = np.zeros(step.shape(self._facts.seen_from(site.scope, site.unbiased).dims), np.float32)
            (bias,) = probe.run(step, {site.unbiased: zeros})
            seen = ~(bias <= HIDDEN)
            wrong = (seen & _padding(keys, dims, step)) | ~seen.any(axis=-1, keepdims=True)
            return not (wrong & ~_padding(queries, dims, step)).any()

        key = (fingerprint_of(self._evaluator, site.scope, [site.biased], [site.unbiased]), keys, queries, dims)
        if key not in self._answers:
            what = f"'{site.biased.name}' as hiding the padding"
            self._answers[key] = self._always(what, LANDMARKS, site.scope, site.biased, [site.unbiased], holds)
        return self._answers[key]

    def _always(
        self, what: str, audit: Audit[set[int]], scope: Scope, tensor: Tensor, free: list[Tensor], holds: _Test
    ) -> bool:
        with attempt(what) as outcome:
            probe = Probe(self._evaluator, audit, scope, [tensor], free)
            steps = [*self._evaluator.padded_steps(_SIZES), *self._far_steps(probe.proof)]
            padded = [step for step in steps if not step.mask.all()]
            padded += self._with_short_caches(padded)
            answers = at_runnable_steps(what, padded, functools.partial(holds, probe))
            if not answers or not all(answers):
                raise Refuse(Code.PADDING_LEAK, "some padding gets through")
        return outcome.refused is None

    def _with_short_caches(self, steps: list[Step]) -> list[Step]:
        """The same steps with trimmed caches shorter than the mask, at which some exports read the wrong columns."""
        trimmed = self._facts.signature.of_kind(StateKind.TRIMMED)
        names = {name for state in trimmed for name in lengths_in(state.length or 0)}
        return [
            replace(step, lengths={**step.lengths, **dict.fromkeys(names, step.past // 2)}) for step in steps if names
        ]

    def _far_steps(self, landmarks: set[int]) -> list[Step]:
        """Padded steps just past each length at which the probed nodes might change their behaviour."""
        steps = []
        for landmark in sorted(each for each in landmarks if each < MAX_POSITIONS)[-_MAX_LANDMARKS:]:
            plain = self._evaluator.step(1, _AROUND_LANDMARK, landmark)
            for parity in (0, 1):
                step = Step.of(plain.mask * (np.arange(plain.total) % 2 == parity), plain.new)
                steps.append(replace(step, lengths=plain.lengths))
        return steps


def _padding(mark: Mark, dims: Shape, step: Step) -> Array:
    """Which elements of a tensor belong to padded tokens, as an array that broadcasts to its shape."""
    rows = _entries(mark.batch, dims, step)
    slots = _entries(mark.token, dims, step)
    count = step.size(mark.token.size) if mark.token else 1
    if count > step.total:
        raise Refuse(Code.PADDING_LEAK, "it has more tokens than the mask")
    return np.asarray(step.mask[rows, step.total - count + slots] == 0)


def _entries(place: Place | None, dims: Shape, step: Step) -> Array:
    if place is None:
        return np.zeros((), np.int64)
    if dims[place.axis] is None:
        raise Refuse(Code.PADDING_LEAK, "its shape cannot be derived")
    entries = np.arange(step.size(dims[place.axis])) // step.size(place.stride) % step.size(place.size)
    return entries.reshape(-1, *[1] * (len(dims) - place.axis - 1))
