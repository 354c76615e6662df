"""Decompose the fused operators of one graph, and compare the result with the original."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from gqa_fuser.callers import ANYONE
from gqa_fuser.files.config import Config
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.standard_ops import non_standard, opened
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.genai.json_values import CONFIG
from gqa_fuser.layouts.genai.padded_batches import batch_guard_sources
from gqa_fuser.lower.caller_shims import token_inputs
from gqa_fuser.options import Options, Progress
from gqa_fuser.read_back import without_additions, without_token_moves
from gqa_fuser.report import LeftNode, UnfuseReport
from gqa_fuser.transforms.last_token import LastTokenPass
from gqa_fuser.transforms.undo import without_last_token
from gqa_fuser.unfusing import differences
from gqa_fuser.unfusing.check import check
from gqa_fuser.unfusing.rewrite import rewrite


@dataclass(frozen=True)
class UnfuseJob:
    opset: int | None  # None keeps the model's
    verify: bool
    progress: Progress
    to_folder: bool = False  # so that a folder which onnxruntime-genai ran stays one


def unfuse_graph(model: Model, job: UnfuseJob) -> tuple[Model, UnfuseReport]:
    """Rewrite and verify, and write nothing. If no node was replaced, the model is the one given."""
    report = UnfuseReport(model.opset, {}, non_standard(model), (), model.node_count)
    if not report.remaining:
        return model, report
    config = Config.beside(model.path)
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
    rewritten = rewrite(original.facts, config, job.opset or model.opset, job.progress, keeps_guards)
    if original is given and given is not whole and not rewritten.grouped:  # the nodes around the operator stay with it
        given = original = whole
        rewritten = rewrite(whole.facts, config, job.opset or model.opset, job.progress, staying=rewritten.left)
    left = tuple(LeftNode(node.label, node.op, reason) for node, reason in rewritten.left.items())
    if rewritten.model is None or (original is not given and not rewritten.grouped):
        return model, replace(report, left=left)

    standard = original.rewritten_as(rewritten.model)
    if had_last_token:
        options = Options(last_token_logits=True, verify=job.verify)
        standard = LastTokenPass(standard, Settings(options, ANYONE, config)).run()
    require_valid_rewrite(standard.model)
    from gqa_fuser.cleanup.dimensions.repair import repair  # late, since sympy is slow to import

    # A provider's options size the cache only for GroupQueryAttention.
    repaired = repair(standard.facts, Config() if rewritten.grouped else config)
    unfused = repaired.model
    report = replace(
        report,
        opset=unfused.opset,
        replaced=dict(Counter(node.op for node in rewritten.replaced).most_common()),
        remaining=non_standard(unfused),
        left=left,
        nodes_after=unfused.node_count,
        restrictions=tuple(differences.restrictions(original.facts, rewritten.grouped, keeps_guards)),
        warnings=tuple(differences.warnings(rewritten.grouped)),
        dims=repaired.findings,
    )
    if not job.verify:
        return unfused, report
    after = original.rewritten_as(unfused).facts
    compared = check(given.facts, after, report.restrictions, rewritten.grouped, job.progress)
    is_verified = bool(compared.scenarios)
    return unfused, replace(report, verified=is_verified, verification=compared.summary, scenarios=compared.scenarios)
