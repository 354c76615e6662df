"""Load, lift and plan: everything that `inspect` shows and that `fuse` starts from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.interface import cache_pairs
from gqa_fuser.files.config import Config
from gqa_fuser.graph.index import Index, Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.options import Progress
from gqa_fuser.ort import record as metadata
from gqa_fuser.ort import session
from gqa_fuser.ort.releases import oldest_loader, show
from gqa_fuser.passes.attention.block import AttentionBlock
from gqa_fuser.passes.attention.config_check import disagreements
from gqa_fuser.passes.attention.hazards import find_hazards
from gqa_fuser.passes.attention.lift.model import lift_model
from gqa_fuser.passes.attention.lower.plan import DTYPES, Plan, plan_layer
from gqa_fuser.passes.attention.restrictions import restrictions
from gqa_fuser.passes.attention.settings import Settings
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.report import Attention, Hazard, InspectReport, Layer, Refusal


@dataclass(frozen=True)
class Analysis:
    evaluator: Evaluator
    config: Config
    plans: dict[int, Plan]  # by the layer's index
    hazards: dict[Node, list[Hazard]]
    report: InspectReport


def analyse(model: Model, settings: Settings, progress: Progress, *, strict: bool) -> Analysis:
    """With `strict`, a model whose type the target has no kernel for is a usage error even if it is fused already."""
    session.require_loadable(model.proto.ir_version, model.opset)
    loader, kernel = oldest_loader(model.proto.ir_version, model.opset) or session.INSTALLED, settings.kernel
    facts, config = Facts(Index(model), optimistic=True), Config.beside(model.path)
    evaluator, hazards = Evaluator(facts), find_hazards(facts, kernel)
    lifted = lift_model(evaluator, lambda done, total: progress("Reading layers", done, total))

    plans, layers = dict[int, Plan](), list[Layer]()
    for index, found in enumerate(lifted):
        if isinstance(found, Refusal):
            layers.append(Layer(index, found.node, "refused", refusal=found))
            continue
        try:
            plans[index] = plan = plan_layer(found, settings, config.max_positions)
        except (Refuse, UsageError) as error:
            if isinstance(error, UsageError) and (strict or not found.existing):
                raise
            refuse = error if isinstance(error, Refuse) else Refuse(Code.PRECISION, str(error))
            layers.append(Layer(index, found.label, "refused", _describe(found), refusal=refuse.at(found.label)))
            continue
        layers.append(
            Layer(
                index, found.label, "kept" if plan.is_kept else "fused", _describe(found), plan.form, notes=plan.notes
            )
        )

    blocks = [each for each in lifted if isinstance(each, AttentionBlock)]
    warnings = [*disagreements(config, blocks), *_warnings(facts, list(plans.values()), settings)]
    if kernel.version and kernel.version < loader:
        warnings.append(
            f"The model's IR version ({model.proto.ir_version}) or opset ({model.opset}) needs onnxruntime "
            f"{show(loader)}, so {show(kernel.version)} will not load it. Export it with an older opset."
        )
    bounded = min(
        (p for p in plans.values() if p.form.max_positions), key=lambda p: p.form.max_positions or 0, default=None
    )
    newest = min((plan.newest for plan in plans.values() if plan.newest), default=None)
    report = InspectReport(
        target=kernel.target.name,
        layers=tuple(layers),
        nodes_before=count_nodes(model),
        oldest_onnxruntime=show(max(loader, *(plan.oldest for plan in plans.values()))) if plans else None,
        newest_onnxruntime=newest and show(newest),
        max_positions=bounded.form.max_positions if bounded else None,
        max_positions_source=bounded.bound_source if bounded else None,
        shared_buffer=kernel.can("shared_buffer") and _can_share(facts, list(plans.values())),
        restrictions=tuple(
            dict.fromkeys(r for plan in plans.values() for r in restrictions(plan, facts.signature, kernel))
        ),
        hazards=tuple(hazard for found in hazards.values() for hazard in found),
        warnings=tuple(warnings),
    )
    return Analysis(evaluator, config, plans, hazards, _with_record(report, metadata.read(model.proto)))


def _with_record(report: InspectReport, record: metadata.Record | None) -> InspectReport:
    """Layers that are kept still have the guards that they were given for the graph that they came from."""
    statuses = {layer.status for layer in report.layers}
    if record is None or "kept" not in statuses:
        return report
    fresh = report.restrictions if "fused" in statuses else ()
    return replace(report, restrictions=tuple(dict.fromkeys([*record.restrictions, *fresh])))


def count_nodes(model: Model) -> int:
    return sum(len(graph.node) for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)))


def quantizes_activations(facts: Facts) -> bool:
    return any(node.proto.op_type.startswith("DynamicQuantize") for node in facts.index.nodes())


def _describe(block: AttentionBlock) -> Attention:
    rotary, mask = block.rotary, block.mask
    return Attention(
        dtype=DTYPES[block.dtype],
        heads=block.heads,
        kv_heads=block.kv_heads,
        head_size=block.head_size,
        scale=block.scale,
        rotary=("interleaved" if rotary.interleaved else "half")
        if rotary
        else "unproven"
        if block.rotary_left
        else None,
        rotary_dims=rotary.dims if rotary else None,
        window=mask.window,
        softcap=block.softcap,
        sinks=block.sinks is not None,
        mask="custom" if mask.bias else "causal+padding" if mask.padded else "causal",
        cache=block.has_past,
    )


def _can_share(facts: Facts, plans: list[Plan]) -> bool:
    """Whether every cache is a fused layer's, and every length comes from the mask."""
    caches = [cache for plan in plans for cache in plan.block.caches]
    pasts = {cache.past.tensor for cache in caches if cache.past and cache.present}
    roomy = all(cache.past or cache.buffer for cache in caches)
    scopes = {plan.block.scope for plan in plans}
    # A size that is read off the cache above the fused layers' branch is not rewritten.
    read_above = any(
        node.op == "Shape" and not any(node.scope.path[: len(scope.path)] == scope.path for scope in scopes)
        for past in pasts
        for node in past.consumers
    )
    whole = bool(pasts) and pasts == set(cache_pairs(facts)) and not isinstance(facts.signature.past, int)
    return whole and roomy and not read_above and all(plan.block.mask.padded for plan in plans)


def _warnings(facts: Facts, plans: list[Plan], settings: Settings) -> list[str]:
    kernel, warnings = settings.kernel, []
    if any(plan.block.dtype == TensorProto.BFLOAT16 for plan in plans) and not kernel.can("bfloat16"):
        warnings.append("The CPU provider runs no bfloat16 model, fused or not. For a GPU, pass --target cuda.")
    if plans and kernel.target.features["operator"].evidence == "read":
        warnings.append(
            f"What {kernel.target.name} computes was read, not run. Check with `gqa-fuser verify --provider`."
        )
    if any(plan.block.mask.padded for plan in plans) and quantizes_activations(facts):
        warnings.append(
            "The model quantizes activations with one scale for the whole batch, padding included. Padded tokens get "
            "other values after fusing, so a padded batch is rounded differently."
        )
    return warnings
