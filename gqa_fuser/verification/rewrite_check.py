"""The comparison of whole models that ends `fuse` and `unfuse`.

A pass's own check shares that pass's beliefs, and stops at the edge of what it rewrote. This one knows only the
signature and the restrictions. It runs reduced models, so that memory does not grow with the model.
"""

from __future__ import annotations

import gc
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Progress
from gqa_fuser.report import Scenario
from gqa_fuser.runtime.session import small_session
from gqa_fuser.verification.comparison import Comparison, is_rounded, measure_for, rounds_activations, why_inconclusive
from gqa_fuser.verification.distance import ROUNDING_MARGIN
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.one_run import compare_one_run, made_up_outputs
from gqa_fuser.verification.reduced_model import is_large, reduced_model
from gqa_fuser.verification.scenarios import LONG, ODD_SCENARIOS, SCENARIOS, SPARE_ROOM_SCENARIOS, Risk, ScenarioSpec

_FAR_ELEMENTS = 2**21  # of the whole cache
_NARROW_CHANNELS = 512  # of an output that are compared. A narrow product has far fewer independent ones
_JITTER = 4e-7  # a few units in the last place
_RANDOM = ("Random", "Multinomial", "Bernoulli")


@dataclass(frozen=True)
class Compared:
    scenarios: tuple[Scenario, ...]
    summary: str


class EarlyRun:
    """The original's half of the comparison, which a second thread runs while the passes rewrite the model.

    onnxruntime releases the GIL while it loads and runs a model. The thread reads the original's facts, so nothing may
    add to them any more. It is not for a large model, where its memory would add to that of each layer's check.
    """

    def __init__(self, original: Facts) -> None:
        session = _session(original, narrow=False)
        self._comparison = Comparison(session, session, (), lambda stage, done, total: None)
        likely = [each.as_reference() for each in SCENARIOS]
        scenarios = _runnable(self._comparison, likely, narrow=False)
        model = reduced_model(original, narrow=False)
        self._is_closed = threading.Event()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._done = self._thread.submit(self._run, model, scenarios)

    def _run(self, model: bytes, scenarios: Sequence[ScenarioSpec]) -> None:
        self._comparison.before.session = small_session(model)
        for scenario in scenarios:
            if not self._is_closed.is_set():
                self._comparison.reference(scenario)

    def hand_over(self, comparison: Comparison, narrow: bool) -> None:
        """Wait for the thread, and give its session and results to a comparison that runs the original alike."""
        own = self._comparison
        is_alike = not narrow and own.before.runner.one_by_one == comparison.before.runner.one_by_one
        if is_alike and not self._is_closed.is_set():
            self._done.result()
            comparison.before.session = own.before.session
            comparison.references |= own.references
        self.close()

    def close(self) -> None:
        """Stop the thread, and free what it has made."""
        self._is_closed.set()
        self._thread.shutdown()
        self._comparison.before.session = None
        self._comparison.references.clear()


def check_whole(
    original: Facts,
    rewritten: Facts,
    risks: Sequence[Risk],
    progress: Progress,
    kind: type[Comparison] = Comparison,
    early: EarlyRun | None = None,
) -> Compared:
    """Compare a rewritten model with the original. Raises VerificationError if they differ."""
    narrow = is_large(original.index.model) or is_large(rewritten.index.model)
    if narrow:
        gc.collect()  # the passes' analyses are full of cycles, and their memory is worth having back first
    with attempt("to compare the whole models") as outcome:
        scenarios = _compare(original, rewritten, risks, narrow, progress, kind, early=early)
        if not narrow and rounds_activations(original) and any(each.status == "wrong" for each in scenarios):
            # One flipped rounding can grow from layer to layer. With narrow weights it dies out, and a fault does not.
            narrow = True
            scenarios = _compare(original, rewritten, risks, narrow, progress, kind)
        if not is_rounded(original) and any(each.status == "wrong" for each in scenarios):
            scenarios = _within_rounding(
                scenarios, _compare(original, original, (), narrow, progress, Comparison, _JITTER)
            )
        _require_agreement(scenarios)
        errors = [scenario.error for scenario in scenarios if scenario.error is not None]
        if not errors:
            raise Refuse(Code.NO_MATCH, scenarios[0].detail)
        if reason := why_inconclusive(scenarios):
            raise Refuse(Code.NO_MATCH, reason)
        subject = "a copy of the whole model with narrow weights" if narrow else "the whole model"
        where = f"in {len(errors)} scenarios" if original.signature.tokens else "on made-up inputs"
        return Compared(scenarios, f"{subject} agrees to {max(errors):.1e} {where}")
    return Compared((), f"the whole model was NOT compared: {outcome.reason}")


def _within_rounding(scenarios: Sequence[Scenario], jittered: Sequence[Scenario]) -> tuple[Scenario, ...]:
    """Accept the errors that float32 rounding can explain.

    `jittered` has the errors that come of changing the last bits of the original's weights, which are large beside huge
    scores.
    """
    unpadded = {scenario.name for scenario in SCENARIOS if not scenario.is_padded and not scenario.shared}
    allowed = ROUNDING_MARGIN * max((each.error or 0.0 for each in jittered if each.name in unpadded), default=0.0)
    return tuple(
        replace(each, status="ok", detail="")
        if each.status == "wrong" and (each.error or math.inf) <= allowed
        else each
        for each in scenarios
    )


def _compare(
    original: Facts,
    rewritten: Facts,
    risks: Sequence[Risk],
    narrow: bool,
    progress: Progress,
    kind: type[Comparison],
    jitter: float = 0.0,
    early: EarlyRun | None = None,
) -> tuple[Scenario, ...]:
    """Run the scenarios on both reduced models. `jitter` is a relative error to give the weights of the second."""
    for node in original.index.nodes():
        if node.proto.op_type.startswith(_RANDOM):
            raise Refuse(Code.NO_MATCH, f"'{node.label}' draws random numbers")
    if original.signature.tokens is None:
        return (_compare_one_run(original, rewritten, narrow, jitter),)
    comparison = kind(_session(original, narrow), _session(rewritten, narrow), risks, progress)
    scenarios = _runnable(comparison, [*SCENARIOS, *SPARE_ROOM_SCENARIOS], narrow)

    def open_original(model: ModelSession) -> None:
        if early:
            progress("Running the original", 0, len(scenarios))
            early.hand_over(comparison, narrow)
        model.session = model.session or small_session(reduced_model(original, narrow))

    def open_rewritten(model: ModelSession) -> None:
        model.session = small_session(reduced_model(rewritten, narrow, jitter))

    return comparison.run(scenarios, open_original, open_rewritten)


def _compare_one_run(original: Facts, rewritten: Facts, narrow: bool, jitter: float) -> Scenario:
    def outputs(facts: Facts, jitter: float) -> list[Array]:
        return made_up_outputs(small_session(reduced_model(facts, narrow, jitter)), facts, original, widened=True)

    measure = measure_for(original, rewritten)
    return compare_one_run(lambda: outputs(original, 0), lambda: outputs(rewritten, jitter), measure)


def _session(facts: Facts, narrow: bool) -> ModelSession:
    return ModelSession(facts, widened=True, most_channels=_NARROW_CHANNELS if narrow else None)


def _runnable(comparison: Comparison, first: Sequence[ScenarioSpec], narrow: bool) -> list[ScenarioSpec]:
    """The `first` scenarios, and then the odd and the long ones, as far as the models can be compared on them."""
    scenarios = [*first, *ODD_SCENARIOS]
    if not narrow:
        scenarios += [LONG, *comparison.far_scenarios(_FAR_ELEMENTS)]
    return list(filter(comparison.has_a_reference, comparison.runnable_scenarios(scenarios)))


def _require_agreement(scenarios: Sequence[Scenario]) -> None:
    for scenario in scenarios:
        if scenario.status not in ("wrong", "failed"):
            continue
        found = scenario.detail if scenario.error is None else f"the error is {scenario.error:.1e} {scenario.detail}"
        raise VerificationError(
            f"Verification failed for the whole model, in the scenario '{scenario.name}': {found.strip()}. "
            "Nothing was written. Try another form, and report this as a fault in gqa-fuser."
        )
