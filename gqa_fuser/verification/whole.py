"""Compare two models end to end, with one in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.tensor_info import HALVES
from gqa_fuser.graph.assertion import assertions_before
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import MS
from gqa_fuser.options import Progress
from gqa_fuser.ort.gqa import Gqa
from gqa_fuser.ort.session import CPU, CannotRun
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import Scenario, VerifyReport
from gqa_fuser.verification import compare
from gqa_fuser.verification.decoder import LOGITS, Decoder
from gqa_fuser.verification.player import Played
from gqa_fuser.verification.risks import Risk, expectation
from gqa_fuser.verification.scripts import PLAIN, SCRIPTS, Script, far_script


@dataclass(frozen=True)
class _Measure:
    tolerance: float
    quantile: float
    name: str


_EXACT = _Measure(5e-4, 1.0, "largest error of any token")
# In half precision, or with quantized activations, one rounding that falls the other way moves a few tokens a lot.
_ROUNDED = _Measure(5e-2, 0.75, "error of the token at the 75th percentile")
_LONG = Script("long generation", ("1" * 24,), (24, 24, 24, 24, 24, 1, 1))
_FAR = 4200  # past the most common window and LongRoPE's switch
_FAR_ELEMENTS = 2**28  # of the whole cache
_SHORT_WINDOW = 100  # the long generation outgrows one up to this size
_PAST_THE_WINDOW = 8


def compare_models(
    original: Facts, fused: Facts, risks: Sequence[Risk] | None, provider: str, progress: Progress
) -> VerifyReport:
    """`risks` are the fused model's restrictions. Without them, it may raise in any scenario but the plainest."""
    before = Decoder(original)
    after = Decoder(fused)
    measure = _ROUNDED if _is_rounded(original) or _is_rounded(fused) else _EXACT
    scripts = _scripts(before, after, provider)
    references = _references(before, scripts, progress)
    try:
        after.open(provider)
    except CannotRun as error:
        return VerifyReport(
            provider, measure.tolerance, measure.name, (Scenario("load", "failed", detail=error.found),)
        )
    scenarios = []
    for done, (script, reference) in enumerate(zip(scripts, references, strict=True)):
        progress("Running the fused model", done, len(scripts))
        if isinstance(reference, Played):
            scenarios.append(_scenario(after, script, reference, risks, measure))
        else:
            scenarios.append(reference)
    return VerifyReport(provider, measure.tolerance, measure.name, tuple(scenarios))


def _scripts(before: Decoder, after: Decoder, provider: str) -> list[Script]:
    record = after.facts.recorded.record
    shares = record is not None and record.shared_buffer and provider == CPU
    scripts = [before.fitted(script) for script in (*SCRIPTS, _LONG, *_far(before, after))]
    scripts = [script for script in scripts if shares or not script.shared]
    return [script for script in scripts if before.signature.mask or not script.is_padded]


def _far(before: Decoder, after: Decoder) -> list[Script]:
    """Steps on a long cache of random values, as far as memory allows."""
    lengths = {_FAR}
    for decoder in (before, after):
        windows = [decoder.facts.recorded.keys_seen(node) or 0 for node in decoder.grouped_nodes]
        lengths |= {window + _PAST_THE_WINDOW for window in windows if window > _SHORT_WINDOW}
    one_token = Step.plain(1, 1, 1)
    per_token = sum(math.prod(one_token.shape(before.facts[past].dims)) for past in before.signature.caches)
    return [far_script(length) for length in sorted(lengths) if 0 < length * per_token <= _FAR_ELEMENTS]


def _references(before: Decoder, scripts: Sequence[Script], progress: Progress) -> list[Played | Scenario]:
    """What the original gives, or the scenario as skipped."""
    try:
        before.open(CPU)
    except CannotRun as error:
        raise InputError(
            f"The CPU provider cannot load {before.name}, so there is nothing to compare with: {error}"
        ) from error
    play = before.player.play_rows_alone if any(map(_ignores_padding, before.grouped_nodes)) else before.player.play
    references: list[Played | Scenario] = []
    for done, script in enumerate(scripts):
        progress("Running the original", done, len(scripts))
        try:
            played = play(replace(script, shared=False))
        except (CannotRun, TooLarge) as error:
            references.append(Scenario(script.name, "skipped", detail=f"the original does not run it: {error}"))
            continue
        if script.cached:  # the long caches of all scripts would have to stay in memory
            played.states.clear()
        references.append(
            played if played.is_finite else Scenario(script.name, "skipped", detail="the original gives NaN")
        )
    before.close()
    return references


def _ignores_padding(node: Node) -> bool:
    """A node whose lengths are the sum of the mask is right only for rows that are run alone, unless it is guarded."""
    gqa = Gqa.read(node)
    return gqa.attention_bias is None and not (gqa.seqlens_k and assertions_before(gqa.seqlens_k))


def _scenario(
    after: Decoder, script: Script, reference: Played, risks: Sequence[Risk] | None, measure: _Measure
) -> Scenario:
    expected = expectation(risks or (), after.player.steps(script))
    if expected.unguarded:
        return Scenario(script.name, "skipped", detail=f"not guarded: {expected.unguarded.message}")
    try:
        found = after.player.play(script)
    except (CannotRun, TooLarge) as error:
        is_allowed = script.name != PLAIN.name and (risks is None or expected.may_raise)
        return Scenario(script.name, "refused" if is_allowed else "failed", detail=str(error))
    return _judged(script.name, reference, found, measure)


def _judged(name: str, reference: Played, found: Played, measure: _Measure) -> Scenario:
    worst: dict[str, float] = {}
    for output, errors in compare.errors(reference, found):
        if not np.isfinite(errors).all():
            return Scenario(name, "wrong", detail=f"NaN, or another shape{_where(output)}")
        if errors.size:
            worst[output] = float(np.quantile(errors, measure.quantile, method="higher"))
    if not worst:
        return Scenario(name, "skipped", detail="no output is of an unpadded token")
    output = max(worst, key=worst.__getitem__)
    if worst[output] <= measure.tolerance:
        return Scenario(name, "ok", worst[output])
    return Scenario(name, "wrong", worst[output], _where(output).removeprefix(", "))


def _where(output: str) -> str:
    return "" if output == LOGITS else f", in '{output}'"


def _is_rounded(facts: Facts) -> bool:
    for node in facts.index.nodes():
        if any(facts[tensor].dtype in HALVES for tensor in filter(None, node.outputs)):
            return True
        if node.proto.op_type.startswith(("DynamicQuantize", "QuantizeLinear")):
            return True
        if node.op == MS + "MatMulNBits" and node.get("accuracy_level", 0) > 1:
            return True
    return False
