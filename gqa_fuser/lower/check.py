"""Run each rewritten layer against the original one.

Both are cut out of their graphs between the same tensors, so only one layer's weights are in memory at a time.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx import TensorProto

from gqa_fuser.analysis.signature import BATCH, NEW, Role, lengths_in
from gqa_fuser.analysis.size import Size, symbols
from gqa_fuser.errors import UsageError, VerificationError
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.lower.layer_cut import Activations, LayerCut, frontier_of
from gqa_fuser.lower.plan import Plan
from gqa_fuser.lower.risks import layer_risks
from gqa_fuser.probe import evidence
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import TooLarge
from gqa_fuser.runtime.gqa import Gqa, Lengths
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.releases import show
from gqa_fuser.runtime.session import INSTALLED, CannotLoad, CannotRun
from gqa_fuser.runtime.targets import CPU
from gqa_fuser.verification.comparison import rounds_activations
from gqa_fuser.verification.distance import ROUNDING_MARGIN, largest_error, midpoint
from gqa_fuser.verification.runner import RunOutputs
from gqa_fuser.verification.scenarios import PLAIN, SCENARIOS, Risk, ScenarioSpec, expectation, far_scenario

_logger = logging.getLogger(__name__)

# The largest difference in a layer's output, relative to its largest value.
TOLERANCES: dict[int, float] = {TensorProto.FLOAT: 5e-4, TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 1e-2}
# Relative. The square of the first is far below the tolerance. A layer that is far from smooth at that scale has
# coarser roundings, and it takes the second to flip them all.
_JITTERS = (2e-3, 2e-2)
_ORDINARY_ROUNDING = 1e-4
_FAR_ELEMENTS = 2**21  # of repeated keys, in the run on a long cache
_FAR_CACHE = 4200  # past the most common window and LongRoPE's switch
_FAR_POSITION = 40000
_FAR_STEPS = 2  # the tokens that a far scenario adds to its cache
# An encoder of sound or images has no cache, padding or positions to vary, and may have thousands of tokens.
_OF_AN_ENCODER = (ScenarioSpec("one row", ("1" * 11,), ()), ScenarioSpec("two rows", ("1" * 6,) * 2, ()))
_SHORT_PAST = 5  # for a layer whose cache the caller has to extend


class LayerVerifier:
    def __init__(self, original: Evaluator, fused: Evaluator, shared_buffer: bool) -> None:
        self._original = original
        self._fused = fused
        self._shared_buffer = shared_buffer
        self._scopes = {scope.path: scope for scope in fused.facts.index.main.walk()}
        self._activations = Activations()
        self._passed: dict[object, ScenarioSpec] = {}  # by the nodes of a layer, the first scenario that they passed
        self._owners: dict[object, Plan] = {}  # by a store. The cut of a KV reader has the owner in it
        self._remarks: dict[str, None] = {}

    @property
    def method(self) -> str:
        return ", ".join([f"on the CPU provider of onnxruntime {show(INSTALLED)}", *self._remarks])

    def verify(self, plan: Plan) -> float:
        """Compare one layer with the original, and return the largest error.

        Raises VerificationError if it is too large.
        """
        _require_runnable(plan)
        if plan.block.dtype == TensorProto.BFLOAT16:
            self._remarks["in float32, since the CPU provider has no bfloat16 kernels"] = None
            return self._compare(plan, widened=True)
        try:
            return self._compare(plan, widened=False)
        except VerificationError:
            if plan.block.dtype != TensorProto.FLOAT16:
                raise
        # With large scores, float16 rounding alone flips which key wins. A wrong rewrite fails in float32 too.
        self._remarks["in float32 where float16 rounding hid the result"] = None
        return self._compare(plan, widened=True)

    def _compare(self, plan: Plan, widened: bool) -> float:
        pair = self._pair(plan, widened)
        before = pair.before.cut
        after = pair.after.cut
        # A layer that is the same graph as one that passed differs only in its weights, which one scenario checks.
        nodes = (before.key, after.key, *(before.info(tensor).shape for tensor in before.fed))
        scenarios = [self._passed[nodes]] if nodes in self._passed else list(self._scenarios(plan))
        errors = []
        first_obstacle = ""
        for scenario in scenarios:
            with attempt(f"to compare the layer at '{plan.block.label}' in the scenario '{scenario.name}'") as outcome:
                errors.append(pair.compare(_fitted(scenario, plan)))
                self._passed.setdefault(nodes, scenario)
            first_obstacle = first_obstacle or outcome.reason
        before.loaded.clear()
        after.loaded.clear()
        if not errors:
            raise pair.failure(
                f"The layer at '{plan.block.label}' cannot be verified: {first_obstacle}. "
                "Check that the original runs in onnxruntime."
            )
        _logger.debug("verified '%s': error %.1e", plan.block.label, max(errors))
        return max(errors)

    def _pair(self, plan: Plan, widened: bool) -> _Pair:
        block = plan.block
        had_norm_inside = block.existing is not None and Gqa.read(block.existing.node).q_norm_weight is not None
        if plan.form.qk_norm or had_norm_inside:
            self._remarks["with the definition of the operator's Q/K norm, which the CPU provider lacks"] = None
        owner = self._owners.setdefault((block.scope, block.store), plan) if block.store else plan
        frontier = {**frontier_of(self._original.facts, owner.block), **frontier_of(self._original.facts, block)}
        old_mode = Mode(faithful=not had_norm_inside, widened=widened)
        new_mode = Mode(faithful=True, widened=widened)
        before = LayerCut(self._original, block.scope, block, frontier, old_mode, self._activations)
        after = LayerCut(self._fused, self._scopes[block.scope.path], block, frontier, new_mode, self._activations)
        if not any(node.op == GQA for node in after.cut.nodes):
            raise VerificationError(f"The layer at '{block.label}' was not replaced. This is a fault in gqa-fuser.")
        return _Pair(plan, before, after, [*layer_risks(owner), *layer_risks(plan)])

    def _scenarios(self, plan: Plan) -> Iterator[ScenarioSpec]:
        if plan.signature.entry:
            yield from _OF_AN_ENCODER
            return
        # What an original with such lengths does with a gap cannot be shown by running its rows alone.
        skips_gaps = plan.block.lengths is Lengths.TOKENS and _may_count_padding(plan.block)
        for scenario in (*SCENARIOS, *_far_scenarios(plan)):
            if (self._shared_buffer or not scenario.shared) and not (skips_gaps and scenario.has_gaps):
                yield scenario


@dataclass(frozen=True)
class _Pair:
    plan: Plan
    before: LayerCut
    after: LayerCut
    risks: list[Risk]

    def compare(self, scenario: ScenarioSpec) -> float:
        """Run both layers on a scenario, and return the error.

        Raises Refuse if there is nothing to compare, and VerificationError if the two differ.
        """
        block = self.plan.block
        expected = expectation(self.risks, self.before.runner.steps(scenario))
        if expected.unguarded:
            raise Refuse(Code.NO_MATCH, f"it runs into a restriction that has no guard ({expected.unguarded})")
        reference = self._reference(scenario, self.before)
        failed = f"Verification failed for the layer at '{block.label}', in the scenario '{scenario.name}'"
        try:
            found = self.after.runner.run_scenario(scenario)
        except CannotRun as error:
            if expected.may_raise and not isinstance(error, CannotLoad):
                raise Refuse(Code.NO_MATCH, f"the fused layer refuses it ({error})") from error
            raise self.failure(f"{failed}: {error}. Nothing was written.") from error
        error_found = largest_error(reference, found)
        if error_found > TOLERANCES[block.dtype] and error_found > self._rounding(
            [scenario, _fitted(PLAIN, self.plan)]
        ):
            raise self.failure(
                f"{failed}: the error is {error_found:.1e}, and {TOLERANCES[block.dtype]:.0e} is allowed. "
                "Nothing was written. Try another form, and report this as a fault in gqa-fuser."
            )
        return error_found

    def _rounding(self, scenarios: Sequence[ScenarioSpec]) -> float:
        """The error that float32 rounding alone can cause in this layer, which is large beside huge scores.

        The original is run on activations that are changed a little, in both directions. The change cancels in the mean
        of the two results, and what is left is rounding.
        """
        cut = self.before.cut
        is_float32 = self.plan.block.dtype == TensorProto.FLOAT or cut.mode.widened
        if not is_float32 or rounds_activations(cut.facts):
            return 0.0
        found = 0.0
        for jitter in _JITTERS:
            for scenario in scenarios:  # one with a few huge scores may flip no rounding by chance
                with attempt(f"to find the rounding in the scenario '{scenario.name}'"):
                    up, down = (self._reference(scenario, self.before.jittered(each)) for each in (jitter, -jitter))
                    found = max(found, largest_error(self._reference(scenario, self.before), midpoint(up, down)))
            if found < _ORDINARY_ROUNDING:
                break
        return ROUNDING_MARGIN * found

    def _reference(self, scenario: ScenarioSpec, layer: LayerCut) -> RunOutputs:
        runner = layer.runner
        run_scenario = runner.run_rows_alone if self.plan.block.lengths is Lengths.TOKENS else runner.run_scenario
        try:
            run = run_scenario(replace(scenario, shared=False))
        except (CannotRun, TooLarge) as error:
            raise Refuse(Code.NO_MATCH, f"the original layer does not run ({error})") from error
        if not run.pieces:
            raise Refuse(Code.NO_MATCH, "at the sizes that the model fixes, it is all padding")
        if not run.is_finite:
            raise Refuse(Code.NO_MATCH, "the original layer gives NaN")
        return run

    def failure(self, message: str) -> VerificationError:
        evidence.offer(message, original=self.before.evaluator.last_run, fused=self.after.evaluator.last_run)
        return VerificationError(message)


def require_feedable(original: Evaluator, plan: Plan) -> None:
    """Raises Refuse if the layer reads inputs of unknown size, and does not run on what is guessed for them."""
    signature = plan.signature
    unknown = [tensor for tensor, role in signature.roles.items() if role is Role.UNKNOWN]
    unsized = [tensor for tensor in unknown if any(map(_is_guessed, signature.infos[tensor].shape or ()))]
    if not unsized:
        return
    block = plan.block
    mode = Mode(faithful=False, widened=True)
    layer = LayerCut(original, block.scope, block, frontier_of(original.facts, block), mode, Activations())
    read = [f"'{tensor.name}'" for tensor in unsized if tensor in layer.cut.fed]
    try:
        if read:
            layer.runner.run_scenario(_fitted(PLAIN, plan))
    except CannotRun as error:
        raise Refuse(Code.LAYOUT, f"it reads {' and '.join(read)}, of sizes that cannot be derived") from error
    finally:
        layer.cut.loaded.clear()


def _is_guessed(size: Size | None) -> bool:
    return size is None or not symbols(size) <= {BATCH, NEW, *lengths_in(size)}


def _require_runnable(plan: Plan) -> None:
    cpu = Kernel(CPU, None)
    needed = max(cpu.since(feature) for feature in plan.features)
    if needed > INSTALLED:
        raise UsageError(
            f"The installed onnxruntime {show(INSTALLED)} cannot run a form for {show(needed)}, so it cannot be "
            "verified. Upgrade onnxruntime, or name an older release with --ort-version."
        )


def _fitted(scenario: ScenarioSpec, plan: Plan) -> ScenarioSpec:
    block = plan.block
    fitted = scenario.fitted(plan.signature.batch, plan.signature.new, block.past, plan.signature.front)
    if not block.mask.padded and not block.mask.verbatim:
        fitted = fitted.unpadded()
    if block.has_past and not block.outputs_its_cache:
        fitted = fitted.one_step(fitted.cached or _SHORT_PAST)
    rows = plan.form.max_positions
    if rows and rows < fitted.length and scenario is PLAIN:  # so that even the shortest table leaves a scenario to run
        fitted = replace(fitted, prompt=tuple(row[:rows] for row in fitted.prompt), chunks=())
    return fitted


def _far_scenarios(plan: Plan) -> Iterator[ScenarioSpec]:
    block = plan.block
    rows = plan.form.max_positions
    if block.mask.window:
        yield far_scenario(block.mask.window + _FAR_STEPS)
    if block.rotary or block.mask.bias:
        longest = _FAR_ELEMENTS // (block.heads * block.head_size)
        yield far_scenario(max(min(longest, (rows or _FAR_CACHE) - _FAR_STEPS), 0))
    if block.rotary and not plan.form.do_rotary:
        scenario = ScenarioSpec("far positions", ("111",), (1,), positions="shifted")
        yield replace(scenario, shift=max((rows or _FAR_POSITION) - scenario.length, 0))


def _may_count_padding(block: AttentionBlock) -> bool:
    by_slot = block.rotary.positions not in ("input", "tokens") if block.rotary else block.rotary_left
    return by_slot or block.mask.window_counts_padding
