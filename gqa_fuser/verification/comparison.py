"""Compare two models end to end, with one in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.errors import InputError
from gqa_fuser.graph.assertion import GUARD_PREFIX, assertions_before
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Progress
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import Scenario, VerifyReport
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.session import CPU, CannotLoad, CannotRun
from gqa_fuser.verification import distance
from gqa_fuser.verification.distance import Measure
from gqa_fuser.verification.model_session import LOGITS, ModelSession, takes_one_token
from gqa_fuser.verification.odd_feeds import Oddity, is_possible
from gqa_fuser.verification.one_run import compare_one_run, made_up_outputs
from gqa_fuser.verification.runner import RunOutputs
from gqa_fuser.verification.scenarios import (
    LONG,
    ODD_SCENARIOS,
    PLAIN,
    SCENARIOS,
    SPARE_ROOM_SCENARIOS,
    Risk,
    ScenarioSpec,
    alone,
    expectation,
    far_scenario,
)

_EXACT = Measure(5e-4, 1.0, "largest error of any token", 0.25)
# In half precision, or with quantized activations, one rounding that falls the other way moves a few tokens a lot.
_ROUNDED = Measure(5e-2, 0.75, "error of the token at the 75th percentile", 0.9)
_LIKE_BUFFERS = (Oddity.ONE_COLUMN, Oddity.SHORT_MASK, Oddity.LONGER_CACHE)
_PAST_THE_CACHE = (Oddity.MASK_VALUES, Oddity.WIDE_MASK)  # the sum of such a mask is more than the cache holds
_FAR = 4200  # past the most common window and LongRoPE's switch
_FAR_ELEMENTS = 2**28  # of the whole cache
_SHORT_WINDOW = 100  # the long generation outgrows one up to this size
_PAST_THE_WINDOW = 8
_NO_REFERENCE = "the original"  # starts the detail of a scenario that is skipped for its sake


def compare_models(
    original: Facts, fused: Facts, risks: Sequence[Risk] | None, provider: str, progress: Progress
) -> VerifyReport:
    """Compare two models with their own weights. The original runs on the CPU provider, and the other on `provider`."""
    if original.signature.tokens is None and fused.signature.tokens is None:
        return _compare_without_tokens(original, fused, provider)
    comparison = Comparison(ModelSession(original), ModelSession(fused), risks, progress)
    scenarios = [*SCENARIOS, *SPARE_ROOM_SCENARIOS, LONG, *comparison.far_scenarios(_FAR_ELEMENTS), *ODD_SCENARIOS]
    scenarios = comparison.runnable_scenarios(scenarios)
    try:
        results = comparison.run(scenarios, lambda before: before.open(CPU), lambda after: after.open(provider))
    except CannotLoad as error:
        raise InputError(
            f"The CPU provider cannot load {comparison.before.name}, so there is nothing to compare with: {error}"
        ) from error
    measure = comparison.measure
    return VerifyReport(provider, measure.tolerance, measure.name, results, inconclusive=why_inconclusive(results))


def _compare_without_tokens(original: Facts, fused: Facts, provider: str) -> VerifyReport:
    def outputs(facts: Facts, provider: str) -> list[Array]:
        model = ModelSession(facts, needs_tokens=False)
        model.open(provider)
        assert model.session
        return made_up_outputs(model.session, facts, original, widened=False)

    measure = measure_for(original, fused)
    scenario = compare_one_run(lambda: outputs(original, CPU), lambda: outputs(fused, provider), measure)
    return VerifyReport(provider, measure.tolerance, measure.name, (scenario,))


def measure_for(*models: Facts) -> Measure:
    return _ROUNDED if any(map(is_rounded, models)) else _EXACT


def why_inconclusive(results: Sequence[Scenario]) -> str | None:
    """A reason if the original gave no reference in most scenarios.

    The odd ones do not count, and nor do those that a guard of the original rejects: it is known not to serve them.
    """
    odd = {scenario.name for scenario in ODD_SCENARIOS}
    ordinary = [each for each in results if each.name not in odd and not _is_guarded_against(each)]
    skipped = [each for each in ordinary if each.status == "skipped" and each.detail.startswith(_NO_REFERENCE)]
    if 2 * len(skipped) <= len(ordinary):
        return None
    return f"the original does not run {len(skipped)} of {len(ordinary)} ordinary scenarios"


def _is_guarded_against(scenario: Scenario) -> bool:
    return scenario.status == "skipped" and GUARD_PREFIX in scenario.detail


class Comparison:
    """Runs scenarios on an original and on a rewrite of it, and judges each.

    `risks` are the rewrite's restrictions. If they are not known, it may raise in any scenario but the plainest.
    """

    def __init__(
        self, before: ModelSession, after: ModelSession, risks: Sequence[Risk] | None, progress: Progress
    ) -> None:
        self.before = before
        self.after = after
        # Such an original is right only for rows that are run alone.
        unmoved = [node for node in before.grouped_nodes if not before.facts.fused.has(node, Trait.COMPACT)]
        self.original_ignores_padding = any(map(_ignores_padding, unmoved))
        self._risks = risks
        self._progress = progress
        self.references: dict[ScenarioSpec, RunOutputs | Scenario] = {}  # what the original has given so far
        if takes_one_token(after.facts):
            before.runner = replace(before.runner, one_by_one=True)
            after.runner = replace(after.runner, one_by_one=True)

    @cached_property
    def measure(self) -> Measure:
        return measure_for(self.before.facts, self.after.facts)

    def far_scenarios(self, most_elements: int) -> list[ScenarioSpec]:
        """Scenarios that decode after a long cache of random values, of which none has more than that many elements."""
        lengths = {_FAR}
        for model in (self.before, self.after):
            windows = [model.facts.fused.keys_seen(node) or 0 for node in model.grouped_nodes]
            lengths |= {window + _PAST_THE_WINDOW for window in windows if window > _SHORT_WINDOW}
        facts = self.before.facts
        one_token = Step.plain(1, 1, 1)
        per_token = sum(math.prod(one_token.shape(facts[past].dims)) for past in facts.signature.caches)
        return [far_scenario(length) for length in sorted(lengths) if 0 < length * per_token <= most_elements]

    def runnable_scenarios(self, scenarios: Sequence[ScenarioSpec]) -> list[ScenarioSpec]:
        """The scenarios that both models have the inputs for, fitted to any sizes that the original fixes."""
        return [self.before.fitted(scenario) for scenario in scenarios if self._has_inputs_for(scenario)]

    def has_a_reference(self, scenario: ScenarioSpec) -> bool:
        """True if the original's outputs in this scenario say what a rewrite of it has to give."""
        if self.original_ignores_padding:  # what it should give for these is a matter of reading, layer by layer
            return not scenario.is_padded and scenario.oddity is None
        return not scenario.is_padded or not self.scales_by_the_batch

    @property
    def scales_by_the_batch(self) -> bool:
        """True if the original quantizes with one scale for the whole batch.

        Padding then moves that scale, and the effect is measured as a loss.
        """
        return self.before.facts.quantizes_activations

    def _has_inputs_for(self, scenario: ScenarioSpec) -> bool:
        fusion = self.after.facts.fusion
        if scenario.masks != "growing" and not (fusion and fusion.is_counted):
            return False
        if scenario.shared:
            return fusion is not None and fusion.shared_buffer
        is_rewritten = self.before.facts.fusion is not None
        if scenario.oddity is Oddity.GIVEN_CACHE and (is_rewritten or self.before.grouped_nodes):
            return False  # its cache may have another layout
        if scenario.oddity in _LIKE_BUFFERS and is_rewritten and self.before.grouped_nodes:
            return False  # it takes the cache for a shared buffer, whose spare slots hold anything
        if scenario.oddity in _PAST_THE_CACHE and self.original_ignores_padding:
            return False  # older kernels then reach outside their buffers, and damage the results of other scenarios
        if scenario.oddity:
            return is_possible(self.before.facts, scenario.oddity) and is_possible(self.after.facts, scenario.oddity)
        signature = self.before.signature
        takes_padding = signature.mask is not None or any(mask.input in signature.scored for mask in signature.masks)
        return takes_padding or not scenario.is_padded

    def run(
        self,
        scenarios: Sequence[ScenarioSpec],
        open_before: Callable[[ModelSession], None],
        open_after: Callable[[ModelSession], None],
    ) -> tuple[Scenario, ...]:
        """Run the original on all scenarios, and then the rewrite. Raises CannotLoad if the original does not load."""
        open_before(self.before)
        references = []
        for done, scenario in enumerate(scenarios):
            self._progress("Running the original", done, len(scenarios))
            references.append(self.reference(scenario))
        self.before.session = None
        try:
            open_after(self.after)
        except CannotLoad as error:
            return (Scenario("load", "failed", detail=error.found),)
        results = []
        for done, (scenario, reference) in enumerate(zip(scenarios, references, strict=True)):
            self._progress("Running the fused model", done, len(scenarios))
            results.append(self._scenario(scenario, reference) if isinstance(reference, RunOutputs) else reference)
        self.after.session = None
        return tuple(results)

    def reference(self, scenario: ScenarioSpec) -> RunOutputs | Scenario:
        """What the original gives, or the scenario as skipped. The original's session must be open."""
        scenario = scenario.as_reference()
        if scenario not in self.references:
            self.references[scenario] = self._new_reference(scenario)
        return self.references[scenario]

    def _new_reference(self, scenario: ScenarioSpec) -> RunOutputs | Scenario:
        try:
            run = self._run_original(scenario)
        except (CannotRun, TooLarge) as error:
            return Scenario(scenario.name, "skipped", detail=f"{_NO_REFERENCE} does not run it: {error}")
        return run if run.is_finite else Scenario(scenario.name, "skipped", detail=f"{_NO_REFERENCE} gives NaN")

    def _run_original(self, scenario: ScenarioSpec) -> RunOutputs:
        runner = self.before.runner
        is_alone = self.original_ignores_padding or scenario.rows_are_requests
        return runner.run_rows_alone(scenario) if is_alone else runner.run_scenario(scenario)

    def _scenario(self, scenario: ScenarioSpec, reference: RunOutputs) -> Scenario:
        steps = self.after.runner.steps(scenario)
        if scenario.rows_are_requests:
            steps = [step for row in range(steps[0].batch) for _, step in alone(steps, row)] + steps[:1]
        expected = expectation(self._risks or (), steps)
        unguarded = Scenario(scenario.name, "skipped", detail=f"not guarded: {expected.unguarded}")
        if expected.is_unsafe:
            return unguarded
        if self.after.needs_buffers and scenario.oddity:
            return Scenario(scenario.name, "skipped", detail="there the model runs only with shared buffers")
        try:
            found = self.after.runner.run_scenario(
                replace(scenario, shared=scenario.shared or self.after.needs_buffers)
            )
        except (CannotRun, TooLarge) as error:
            is_allowed = scenario.name != PLAIN.name if self._risks is None else expected.may_raise
            return Scenario(scenario.name, "refused" if is_allowed else "failed", detail=str(error))
        return unguarded if expected.unguarded else _judged(scenario.name, reference, found, self.measure)


def _ignores_padding(node: Node) -> bool:
    """True if a GroupQueryAttention node takes only the sum of the mask, with no bias and no guard."""
    gqa = Gqa.read(node)
    return gqa.attention_bias is None and not (gqa.seqlens_k and assertions_before(gqa.seqlens_k))


def _judged(name: str, reference: RunOutputs, found: RunOutputs, measure: Measure) -> Scenario:
    worst: dict[str, float] = {}
    discrete = distance.discrete_names(reference)
    for output, errors in distance.errors(reference, found):
        if not np.isfinite(errors).all():
            return Scenario(name, "wrong", detail=f"NaN, or another shape {_where(output)}".strip())
        if errors.size and output in discrete:
            share = _quantile(errors, _ROUNDED.quantile)
            worst[output] = share if share > measure.most_other_ids else 0.0
        elif errors.size:
            worst[output] = _quantile(errors, measure.quantile)
    if not worst:
        return Scenario(name, "skipped", detail="no output is of an unpadded token")
    output = max(worst, key=worst.__getitem__)
    if worst[output] <= measure.tolerance:
        return Scenario(name, "ok", worst[output])
    return Scenario(name, "wrong", worst[output], _where(output))


def _quantile(errors: Array, quantile: float) -> float:
    return float(errors.max() if quantile == 1 else np.quantile(errors, quantile, method="higher"))


def _where(output: str) -> str:
    return "" if output == LOGITS else f"in '{output}'"


def is_rounded(facts: Facts) -> bool:
    outputs = (tensor for node in facts.index.nodes() for tensor in node.outputs if tensor)
    return rounds_activations(facts) or any(facts[tensor].dtype in HALVES for tensor in outputs)


def rounds_activations(facts: Facts) -> bool:
    """True if the model quantizes some activations to integers."""
    for node in facts.index.nodes():
        if node.proto.op_type.startswith(("DynamicQuantize", "QuantizeLinear")):
            return True
        if node.op == MS + "MatMulNBits" and node.get("accuracy_level", 0) > 1:
            return True
    return False
