"""Load a finished model and run a prompt and a step, before it is written.

The comparisons run float32 copies without optimizations, and see neither the layout's nodes nor the release gates. This
run has the graph's own types and a session with a user's settings, so it meets the kernels that the user will.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import VerificationError
from gqa_fuser.files.half_scales import with_half_scales
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lower.kernels import require_kernels
from gqa_fuser.report import FinalRun, FuseReport, RunWeights
from gqa_fuser.runtime.releases import parse_version, show
from gqa_fuser.runtime.session import CPU, INSTALLED, can_start
from gqa_fuser.verification.model_session import ModelSession, takes_one_token
from gqa_fuser.verification.one_run import made_up_outputs
from gqa_fuser.verification.reduced_model import is_large, is_small_enough, runnable_copy, widened
from gqa_fuser.verification.scenarios import ScenarioSpec
from gqa_fuser.verification.staged_session import StagedSession

_PROMPT_AND_STEP = ScenarioSpec("prompt and step", ("11111",), (1,))
_NOT_FINITE = "it gives NaN or infinity"


def with_final_run(model: Model, report: FuseReport, settings: Settings, *, original: Facts) -> FuseReport:
    """The report, with where the model ran. Raises VerificationError if the input runs and the model does not."""
    if not settings.options.verify or model is original.index.model:
        return report
    settings.progress("Running the result", 0, 1)
    facts = derive(model, remembered=settings.options.roles)
    require_kernels(facts, original, settings)  # in every release and on every device, where the run has one of each
    return replace(report, final_run=_final_run(facts, original, settings))


def _final_run(facts: Facts, original: Facts, settings: Settings) -> FinalRun:
    if reason := _other_release(facts):
        return FinalRun(None, reason=reason)
    own = settings.kernel.target.provider
    provider = own if own and can_start(own) else CPU
    run = _Run(facts, provider, provider != own, settings.caller.only_appends_in_place)
    # The CPU has no bfloat16 kernels, so for such a model the default target stands for any provider.
    return _judged(run, original, run.provider != own or (own == CPU and settings.options.precision == "bf16"))


def run_on_cpu(facts: Facts, original: Facts, narrow: Model | None = None) -> FinalRun:
    """The same for a model that has no target. `narrow` is a copy with narrow weights, if the caller has made it."""
    run = _Run(facts, CPU, stands_in=True, narrow=narrow, one_by_one=takes_one_token(original))
    return _judged(run, original, is_for_another=False)


def _judged(run: _Run, original: Facts, is_for_another: bool) -> FinalRun:
    """With `is_for_another`, the model is for another provider, so this one need not have its kernels."""
    failure = run.failure()
    if failure is None:
        return FinalRun(run.provider, run.weights)
    baseline = _Run(original, CPU, stands_in=True)
    if failure != _NOT_FINITE and run.lacks_only_kernels():
        if is_for_another or baseline.failure():
            return FinalRun(None, reason=f"no installed provider runs it in its own types ({failure})")
    elif reason := baseline.failure(in_float32=failure != _NOT_FINITE):
        return FinalRun(None, reason=f"the input does not run on made-up values either ({reason})")
    raise VerificationError(
        f"The result does not run on {run.provider} in onnxruntime {show(INSTALLED)}, so nothing was written: "
        f"{failure}. Try another form or precision, and report this as a fault in gqa-fuser."
    )


def _other_release(facts: Facts) -> str | None:
    """Why the installed onnxruntime is not to run the model, if it is outside the releases that the model is for."""
    fusion = facts.fusion
    oldest, newest = (fusion.oldest_onnxruntime, fusion.newest_onnxruntime) if fusion else (None, None)
    is_outside = (oldest and parse_version(oldest) > INSTALLED) or (newest and parse_version(newest) < INSTALLED)
    return f"it is not for the installed onnxruntime {show(INSTALLED)}" if is_outside else None


@dataclass
class _Run:
    """One model on one provider. If that `stands_in` for the target's, attention nodes are adapted to it."""

    facts: Facts
    provider: str
    stands_in: bool
    shares_buffers: bool = False
    narrow: Model | None = None
    one_by_one: bool = False  # for a model that takes one token a step, and has no record to say so

    def __post_init__(self) -> None:
        self._copy = self.narrow or runnable_copy(self.facts, for_the_cpu=self.stands_in)
        self.weights: RunWeights = "narrow" if self.narrow or is_large(self.facts.index.model) else "own"
        if not is_small_enough(self._copy):  # its weights are of a kind that cannot be made narrow
            self._copy = runnable_copy(self.facts, for_the_cpu=True)
            self.provider, self.weights = CPU, "staged"

    def failure(self, in_float32: bool = False) -> str | None:
        """None if the model loads and runs, and otherwise what went wrong."""
        with attempt(f"to run the model on {self.provider}") as outcome:
            is_finite = self._play(widened(self._copy) if in_float32 else self._copy, in_float32)
            # With narrow weights, the values are not the model's.
            return None if is_finite or self.weights != "own" else _NOT_FINITE
        return outcome.reason

    def lacks_only_kernels(self) -> bool:
        """For a model that has failed: true if it runs in float32. Raises if its own types do not fit together."""
        require_valid_rewrite(self.facts.index.model)
        return self.failure(in_float32=True) is None

    def _play(self, copy: Model, in_float32: bool) -> bool:
        """Run the copy, and tell whether its results are finite."""
        model = ModelSession(self.facts, widened=in_float32, needs_tokens=False)
        if self.weights == "staged":
            model.use(_Unbound(copy, keeps=False, optimizes=True), CPU)
        else:
            model.open(self.provider, copy=with_half_scales(copy))
        assert model.session
        if self.facts.signature.tokens is None:
            outputs = made_up_outputs(model.session, self.facts, self.facts, in_float32)
            return not any(np.isnan(each).any() for each in outputs)
        fusion = self.facts.fusion
        shared = model.needs_buffers or (self.shares_buffers and fusion is not None and fusion.shared_buffer)
        if self.one_by_one or takes_one_token(self.facts):
            model.runner = replace(model.runner, one_by_one=True)
        scenario = replace(_PROMPT_AND_STEP, shared=shared)
        if fusion and fusion.static_shapes:
            scenario = replace(scenario, masks="fixed")
        if model.fitted(scenario).cached:  # it starts after a past, where a batch may be held to one token
            scenario = replace(scenario, prompt=("1",))
        return model.runner.run_scenario(model.fitted(scenario)).is_finite


class _Unbound(StagedSession):
    """Stages cannot share a buffer. They take it as a static cache, and its next state is not needed here."""

    def run_in_place(self, feeds: Mapping[str, Any], outputs: Sequence[str], shared: Mapping[str, str]) -> list[Array]:
        arrays = {name: feed if isinstance(feed, np.ndarray) else feed.numpy() for name, feed in feeds.items()}
        return self.run(arrays, outputs)
