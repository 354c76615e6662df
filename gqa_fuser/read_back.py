"""Take out of a model what an earlier run added around its layers, so that passes can treat it as any other export."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from gqa_fuser.analysis.input_report import describe_inputs
from gqa_fuser.decompositions.stacked_rotary import unstacked
from gqa_fuser.emit.shims import without_shims
from gqa_fuser.files.half_scales import with_half_scales
from gqa_fuser.graph.index import Tensor
from gqa_fuser.ir.decoder import CacheQuantization, Decoder, Origin
from gqa_fuser.ir.settings import CACHE_FEATURES, Settings
from gqa_fuser.lower.caller_shims import find_restoring
from gqa_fuser.lower.release_gates import without_runtime_guards
from gqa_fuser.quantization.kv_cache import layers_of, read_quantized, with_caches
from gqa_fuser.transforms.undo import without_compaction, without_last_token, without_packing


def read_back(given: Decoder, settings: Settings) -> tuple[Decoder, Settings]:
    """The decoder that the passes start from, and settings that ask again for what had to be taken out."""
    roles = settings.options.roles
    decoder = without_additions(given, roles)
    decoder = decoder.reread_as(unstacked(decoder.model, settings.config), roles)
    cache = _cache_to_undo(decoder, settings)
    if cache:
        decoder = decoder.reread_as(with_caches(decoder.facts, layers_of(decoder.facts), None), roles)
        settings = settings.with_options(kv_cache=settings.options.kv_cache or f"int{cache.bits}")
    origin = Origin(decoder.analysis, cache)
    decoder = without_token_moves(decoder, roles)
    for_counted_masks = settings.caller.counts_mask or settings.static_shapes
    if (whole := without_last_token(decoder.facts, for_counted_masks)) is not decoder.model:
        decoder = decoder.reread_as(whole, roles)
        settings = settings.with_options(last_token_logits=True)
    decoder = replace(decoder, origin=origin, is_changed=bool(cache) or decoder.analysis is not origin.reference)
    stored = with_half_scales(given.model)
    return with_blank_report(decoder, settings).reporting(nodes_before=stored.node_count), settings


def with_blank_report(decoder: Decoder, settings: Settings) -> Decoder:
    """The report has what is known before any pass has added its part."""
    inputs = describe_inputs(decoder.facts)
    return decoder.reporting(
        target=settings.kernel.target.name, nodes_before=decoder.model.node_count, signature=inputs
    )


def without_additions(decoder: Decoder, roles: Mapping[str, str], keeps: Collection[Tensor] = ()) -> Decoder:
    """Drops the shims and the release gates, except those that start at one of `keeps`. The model still runs."""
    model = without_shims(decoder.facts, keeps, list(find_restoring(decoder.facts)))
    return decoder.reread_as(without_runtime_guards(model), roles)


def without_token_moves(decoder: Decoder, roles: Mapping[str, str]) -> Decoder:
    """Drops the nodes that move or drop tokens, so that the layers can be lifted. The model then cannot be run."""
    for strip in (without_packing, without_compaction):
        decoder = decoder.reread_as(strip(decoder.facts), roles)
    return decoder


def _cache_to_undo(decoder: Decoder, settings: Settings) -> CacheQuantization | None:
    """A quantized cache is undone if the options name a cache, or if the target can be given this one again."""
    cache = read_quantized(decoder.facts)
    return (
        cache if cache and (settings.options.kv_cache or settings.own_kernel.can(CACHE_FEATURES[cache.bits])) else None
    )
