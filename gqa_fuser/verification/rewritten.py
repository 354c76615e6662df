"""The comparison of whole models that ends `fuse` and `unfuse`.

A pass's own check shares that pass's beliefs, and stops at the edge of what it rewrote. This one knows only the
signature and the restrictions. It runs stand-ins, so that memory does not grow with the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.options import Progress
from gqa_fuser.report import Scenario
from gqa_fuser.runtime.session import small_session
from gqa_fuser.verification.compare import ROUNDING_MARGIN
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.reduced_model import is_large, reduced_model
from gqa_fuser.verification.risks import Risk
from gqa_fuser.verification.scenarios import LONG, ODD_SCENARIOS, SCENARIOS, SPARE_ROOM_SCENARIOS
from gqa_fuser.verification.whole import Comparison, is_rounded, rounds_activations

_FAR_ELEMENTS = 2**21  # of the whole cache
_NARROW_CHANNELS = 512  # of an output that are compared. A narrow product has far fewer independent ones
_JITTER = 4e-7  # a few units in the last place
_RANDOM = ("Random", "Multinomial", "Bernoulli")


@dataclass(frozen=True)
class Compared:
    scenarios: tuple[Scenario, ...]
    summary: str


def check_whole(
    original: Facts, rewritten: Facts, risks: Sequence[Risk], progress: Progress, kind: type[Comparison] = Comparison
) -> Compared:
    """Raises VerificationError if they differ."""
    narrow = is_large(original.index.model) or is_large(rewritten.index.model)
    with attempt("to compare the whole models") as outcome:
        scenarios = _play(original, rewritten, risks, narrow, progress, kind)
        if not narrow and rounds_activations(original) and any(each.status == "wrong" for each in scenarios):
            # One flipped rounding can grow from layer to layer. With narrow weights it dies out, and a fault does not.
            narrow = True
            scenarios = _play(original, rewritten, risks, narrow, progress, kind)
        if not is_rounded(original) and any(each.status == "wrong" for each in scenarios):
            scenarios = _within_rounding(
                scenarios, _play(original, original, (), narrow, progress, Comparison, _JITTER)
            )
        _require_agreement(scenarios)
        errors = [scenario.error for scenario in scenarios if scenario.error is not None]
        if not errors:
            raise Refuse(Code.NO_MATCH, scenarios[0].detail)
        subject = "a copy of the whole model with narrow weights" if narrow else "the whole model"
        return Compared(scenarios, f"{subject} agrees to {max(errors):.1e} in {len(errors)} scenarios")
    return Compared((), f"the whole model was NOT compared: {outcome.reason}")


def _within_rounding(scenarios: Sequence[Scenario], jittered: Sequence[Scenario]) -> tuple[Scenario, ...]:
    """Beside huge scores, float32 itself leaves the result open: the last bits of the weights move it as much."""
    unpadded = {scenario.name for scenario in SCENARIOS if not scenario.is_padded and not scenario.shared}
    allowed = ROUNDING_MARGIN * max((each.error or 0.0 for each in jittered if each.name in unpadded), default=0.0)
    return tuple(
        replace(each, status="ok", detail="")
        if each.status == "wrong" and (each.error or math.inf) <= allowed
        else each
        for each in scenarios
    )


def _play(
    original: Facts,
    rewritten: Facts,
    risks: Sequence[Risk],
    narrow: bool,
    progress: Progress,
    kind: type[Comparison],
    jitter: float = 0.0,
) -> tuple[Scenario, ...]:
    """`jitter` is a relative error to give the weights of the second model."""
    for node in original.index.nodes():
        if node.proto.op_type.startswith(_RANDOM):
            raise Refuse(Code.NO_MATCH, f"'{node.label}' draws random numbers")
    channels = _NARROW_CHANNELS if narrow else None
    before = ModelSession(original, widened=True, most_channels=channels)
    after = ModelSession(rewritten, widened=True, most_channels=channels)
    comparison = kind(before, after, risks, progress)
    scenarios = [*SCENARIOS, *SPARE_ROOM_SCENARIOS, *ODD_SCENARIOS]
    if not narrow:
        scenarios += [LONG, *comparison.far_scenarios(_FAR_ELEMENTS)]

    def open_reduced(decoder: ModelSession) -> None:
        decoder.session = small_session(reduced_model(decoder.facts, narrow, jitter if decoder is after else 0.0))

    scenarios = [
        scenario for scenario in comparison.runnable_scenarios(scenarios) if comparison.has_a_reference(scenario)
    ]
    return comparison.run(scenarios, open_reduced, open_reduced)


def _require_agreement(scenarios: Sequence[Scenario]) -> None:
    for scenario in scenarios:
        if scenario.status not in ("wrong", "failed"):
            continue
        found = scenario.detail if scenario.error is None else f"the error is {scenario.error:.1e} {scenario.detail}"
        raise VerificationError(
            f"Verification failed for the whole model, in the scenario '{scenario.name}': {found.strip()}. "
            "Nothing was written. Try another form, and report this as a fault in gqa-fuser."
        )
