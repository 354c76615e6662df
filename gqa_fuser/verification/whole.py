"""Compare two models end to end, with one in memory at a time."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gqa_fuser.errors import InputError
from gqa_fuser.facts.tensor_info import HALVES
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import GQA, MS
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Progress
from gqa_fuser.ort import record as metadata
from gqa_fuser.ort import session
from gqa_fuser.ort.marks import guard_code, window_of
from gqa_fuser.probe.evaluate import CannotRun
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import Restriction, Scenario, VerifyReport
from gqa_fuser.verification.decoder import Decoder
from gqa_fuser.verification.generate import is_finite, token_errors
from gqa_fuser.verification.scripts import SCRIPTS, Script, far_script

# In half precision, or with quantized activations, one rounding that falls the other way moves a few tokens a lot.
_EXACT = (5e-4, 1.0, "largest error of any token")
_ROUNDED = (5e-2, 0.75, "error of the token at the 75th percentile")
_LONG = Script("long generation", ("1" * 24,), (*[24] * 5, 1, 1), ("one_token", "max_positions"))
_FAR = 4200  # past the most common window and LongRoPE's switch
_FAR_ELEMENTS = 2**28


def verify(original: Source, fused: Source, *, provider: str = "cpu", progress: Progress | None = None) -> VerifyReport:
    """Compare the logits of unpadded tokens. The original runs on the CPU provider, and `fused` on `provider`."""
    provider = session.provider_name(provider)
    before, after = Decoder(load(original)), Decoder(load(fused))
    record = metadata.read(after.facts.index.model.proto)
    restrictions = [each for each in (record.restrictions if record else ()) if each.code != "batch_chunk"]
    if any(node.input(16) is None for node in _grouped(after)):  # this provider's limit, whatever the target's
        restrictions.append(Restriction("batch_chunk", ""))
    shared = bool(record and record.shared_buffer) and provider == session.CPU
    signature = before.facts.signature
    scripts = [script for script in (*SCRIPTS, _LONG, *_far(before, after)) if shared or not script.shared]
    scripts = [
        script.fitted(signature.batch, signature.new, signature.past if before.pairs else 0) for script in scripts
    ]
    scripts = [script for script in scripts if signature.mask or not script.is_padded]
    tick = progress or (lambda *_: None)
    tolerance, quantile, metric = _ROUNDED if _is_rounded(before) or _is_rounded(after) else _EXACT

    try:
        before.open(session.CPU)
    except CannotRun as error:
        raise InputError(
            f"The CPU provider cannot load {before.name}, so there is nothing to compare with: {error}"
        ) from error
    # A node that takes its lengths from the sum of the mask is right only for rows that are run alone, unless guarded.
    guarded = any(guard_code(node) for node in before.facts.index.nodes())
    compacts = not guarded and any(node.input(10) is None for node in _grouped(before))
    expected: list[list[Array] | str] = []
    for done, script in enumerate(scripts):
        tick("Running the original", done, len(scripts))
        expected.append(_reference(before, script, compacts))
    before.close()

    try:
        after.open(provider)
    except CannotRun as error:
        return VerifyReport(provider, tolerance, metric, (Scenario("load", "failed", detail=str(error)),))
    scenarios = []
    for done, (script, wanted) in enumerate(zip(scripts, expected, strict=True)):
        tick("Running the fused model", done, len(scripts))
        risks = [each for each in restrictions if each.code in script.may_raise]
        unguarded = [each for each in risks if not each.enforced]
        unguarded = [each for each in unguarded if each.code != "max_positions" or script.cached or script is _LONG]
        if isinstance(wanted, str) or unguarded:
            detail = wanted if isinstance(wanted, str) else f"not guarded: {unguarded[0].message}"
            scenarios.append(Scenario(script.name, "skipped", detail=detail))
            continue
        try:
            found, _ = after.player.play(script)
        except (CannotRun, TooLarge) as error:
            allowed = done > 0 and bool(risks or not record)
            scenarios.append(Scenario(script.name, "refused" if allowed else "failed", detail=str(error)))
            continue
        errors = token_errors(script.steps(before.player.one_by_one), wanted, found)
        worst = float(np.quantile(errors, quantile, method="higher")) if np.isfinite(errors).all() else None
        if worst is None:
            scenarios.append(Scenario(script.name, "wrong", detail="NaN, or another shape"))
        else:
            scenarios.append(Scenario(script.name, "ok" if worst <= tolerance else "wrong", worst))
    return VerifyReport(provider, tolerance, metric, tuple(scenarios))


def _grouped(decoder: Decoder) -> list[Node]:
    return [node for node in decoder.facts.index.nodes() if node.op == GQA]


def _reference(decoder: Decoder, script: Script, rows_alone: bool) -> list[Array] | str:
    """The logits, or why there are none."""
    try:
        logits, _ = decoder.player.play(replace(script, shared=False), rows_alone)
    except (CannotRun, TooLarge) as error:
        return f"the original does not run it: {error}"
    return logits if is_finite(script.steps(decoder.player.one_by_one), logits) else "the original gives NaN"


def _is_rounded(decoder: Decoder) -> bool:
    facts = decoder.facts
    return any(
        facts[node.output].dtype in HALVES
        or node.proto.op_type.startswith(("DynamicQuantize", "QuantizeLinear"))
        or (node.op == MS + "MatMulNBits" and node.get("accuracy_level", 0) > 1)
        for node in facts.index.nodes()
        if any(node.outputs)
    )


def _far(*decoders: Decoder) -> list[Script]:
    """Steps on a long cache of random values, as far as memory allows."""
    windows = {window_of(n.proto) or 0 for each in decoders for n in _grouped(each)}
    facts = decoders[0].facts
    per_token = sum(math.prod(Step.plain(1, 1, 1).shape(facts[past].dims)) for past in decoders[0].pairs)
    lengths = sorted({_FAR, *(window + 8 for window in windows if window > 100)})
    return [far_script(length) for length in lengths if 0 < length * per_token <= _FAR_ELEMENTS]
