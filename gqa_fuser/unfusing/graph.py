"""Decompose the fused operators of one graph, and compare the result with the original."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import ANYONE
from gqa_fuser.files.config import Config
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.final_run import run_on_cpu
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.standard_ops import non_standard, opened
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.genai.json_values import CONFIG
from gqa_fuser.layouts.genai.padded_batches import batch_guard_sources
from gqa_fuser.lower.caller_shims import token_inputs
from gqa_fuser.options import Options, Progress
from gqa_fuser.read_back import without_additions, without_token_moves
from gqa_fuser.report import LeftNode, Restriction, UnfuseReport
from gqa_fuser.transforms.last_token import LastTokenPass
from gqa_fuser.transforms.undo import without_last_token
from gqa_fuser.unfusing import differences
from gqa_fuser.unfusing.check import check
from gqa_fuser.unfusing.operators import NO_CPU_KERNEL
from gqa_fuser.unfusing.rewrite import Rewritten, rewrite, with_only
from gqa_fuser.unfusing.weights import Dequantized, dequantize
from gqa_fuser.unfusing.weights_check import (
    WRONG_ON_THE_CPU,
    check_weights,
    describe,
    is_wrong_on_the_cpu,
    without_rounding,
)
from gqa_fuser.verification.reduced_model import is_large, runnable_copy


@dataclass(frozen=True)
class UnfuseJob:
    opset: int | None  # None keeps the model's
    verify: bool
    progress: Progress
    to_folder: bool = False  # so that a folder which onnxruntime-genai ran stays one


@dataclass(frozen=True)
class _Decomposed:
    """A model after the first step, which leaves the operators that hold quantized weights."""

    given: Decoder  # the input, without what an earlier run added for its caller and its runtime
    standard: Decoder
    rewritten: Rewritten
    restrictions: tuple[Restriction, ...]


def unfuse_graph(model: Model, job: UnfuseJob) -> tuple[Model, UnfuseReport]:
    """Rewrite and verify, and write nothing. If no node was replaced, the model is the one given."""
    report = UnfuseReport(model.opset, {}, non_standard(model), (), model.node_count)
    if not report.remaining:
        return model, report
    config = Config.beside(model.path)
    decomposed, left = _decompose(model, config, job)
    if decomposed is None:
        return model, replace(report, left=_listed(left))
    standard, rewritten = decomposed.standard, decomposed.rewritten
    dequantized = dequantize(standard.facts)
    report = replace(report, left=_listed(left | dequantized.left))
    replaced = [*rewritten.replaced, *dequantized.replaced]
    if not replaced:
        return model, report
    require_valid_rewrite(dequantized.model)
    from gqa_fuser.cleanup.dimensions.repair import repair  # late, since sympy is slow to import

    # A provider's options size the cache only for GroupQueryAttention.
    repaired = repair(standard.rewritten_as(dequantized.model).facts, Config() if rewritten.grouped else config)
    unfused = repaired.model
    is_corrected = any(is_wrong_on_the_cpu(standard.facts, node) for node in dequantized.replaced)
    report = replace(
        report,
        opset=unfused.opset,
        replaced=dict(Counter(node.op for node in replaced).most_common()),
        remaining=non_standard(unfused),
        nodes_after=unfused.node_count,
        restrictions=decomposed.restrictions,
        warnings=(*differences.warnings(rewritten.grouped), *([WRONG_ON_THE_CPU] if is_corrected else [])),
        dims=repaired.findings,
    )
    if not job.verify:
        return unfused, report
    return unfused, _verified(report, decomposed, replace(dequantized, model=unfused), job.progress)


def _decompose(model: Model, config: Config, job: UnfuseJob) -> tuple[_Decomposed | None, dict[Node, str]]:
    """The first step, and the nodes that it leaves. There is none if the model has to stay as it is."""
    opset = job.opset or model.opset
    whole = Decoder.given(opened(model), {})
    own = whole.facts.fusion
    # genai can make batches and lengths on which the export itself is wrong, so the guards against those stay.
    keeps_guards = (
        job.to_folder and own is not None and config.folder is not None and (config.folder / CONFIG).is_file()
    )
    keeps = [*token_inputs(whole.facts), *(batch_guard_sources(whole.facts) if keeps_guards else ())]
    given = without_additions(whole, {}, keeps)
    unmoved = without_token_moves(given, {})
    original = unmoved.reread_as(without_last_token(unmoved.facts), {})
    had_last_token = original is not unmoved
    rewritten = rewrite(original.facts, config, opset, job.progress, keeps_guards)
    if any(node.op == GQA for node in rewritten.left):  # the nodes around the operator stay with it
        if original is not given:
            return None, rewritten.left
        if given is not whole:
            given = original = whole
            rewritten = rewrite(whole.facts, config, opset, job.progress, staying=rewritten.left)
    standard = original.rewritten_as(rewritten.model)
    if had_last_token:
        options = Options(last_token_logits=True, verify=job.verify)
        standard = LastTokenPass(standard, Settings(options, ANYONE, config)).run()
    restrictions = tuple(differences.restrictions(original.facts, rewritten.grouped, keeps_guards))
    return _Decomposed(given, standard, rewritten, restrictions), rewritten.left


def _listed(left: Mapping[Node, str]) -> tuple[LeftNode, ...]:
    return tuple(LeftNode(node.label, node.op, reason) for node, reason in left.items())


def _verified(report: UnfuseReport, first: _Decomposed, second: Dequantized, progress: Progress) -> UnfuseReport:
    """Compare the whole models, hold each quantized operator against its kernel, and run the result."""
    standard = first.standard
    result = standard.rewritten_as(second.model)
    is_narrow = bool(second.replaced) and (is_large(first.given.model) or is_large(result.model))
    # The whole is then compared as it was before the second step.
    is_split = is_narrow or WRONG_ON_THE_CPU in report.warnings
    without_kernel = [node for node in first.given.facts.index.nodes() if node.op in NO_CPU_KERNEL]
    reference = (
        first.given.rewritten_as(with_only(first.given.facts, without_kernel)) if without_kernel else first.given
    )
    compared = check(
        _exact(reference),
        _exact(standard if is_split else result),
        report.restrictions,
        first.rewritten.grouped,
        progress,
    )
    scenarios, findings = compared.scenarios, [compared.summary]
    is_verified = bool(scenarios) and not without_kernel
    if without_kernel:
        findings.append(f"{without_kernel[0].proto.op_type} was NOT compared, since the CPU provider lacks it")
    if second.replaced:
        weights = check_weights(standard.facts, second, progress)
        is_verified &= weights.status == "ok"
        scenarios += (weights,)
        findings.append(describe(weights))
    progress("Running the result", 0, 1)
    # Narrow weights are made from the operators, and not from their decompositions.
    narrow = dequantize(standard.rewritten_as(runnable_copy(standard.facts, False)).facts).model if is_narrow else None
    run = run_on_cpu(result.facts, first.given.facts, narrow)
    return replace(report, verified=is_verified, verification="; ".join(findings), scenarios=scenarios, final_run=run)


def _exact(decoder: Decoder) -> Facts:
    return decoder.rewritten_as(without_rounding(decoder.model)).facts
