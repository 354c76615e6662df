"""A model that an earlier run wrote in a form which cannot be read back. It is kept as it is, or refused."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.decompositions.gqa_lengths import counts_outside
from gqa_fuser.graph.fusion import Fusion, Trait
from gqa_fuser.ir.settings import Settings
from gqa_fuser.runtime.releases import parse_version


def settled_record(facts: Facts, settings: Settings) -> Fusion | None:
    """The model's record, if it is such a model and nothing else is asked for than it is."""
    fusion, options, kernel = facts.fusion, settings.options, settings.kernel
    if fusion is None or not (fusion.is_final or counts_outside(facts)) or len(facts.fused.layers) < len(fusion.layers):
        return None
    choices = (options.padding, options.packed_qkv, options.do_rotary, options.max_positions, options.window_cache)
    if (
        any(choice is not None for choice in (*choices, options.layout, settings.static_shapes or None))
        or fusion.target != kernel.target.name
    ):
        return None
    if options.last_token_logits and any(Trait.SHOWS_ZEROS in layer.traits for layer in fusion.layers):
        return None
    if kernel.version and fusion.oldest_onnxruntime and kernel.version < parse_version(fusion.oldest_onnxruntime):
        return None
    return fusion if all(layer.form and layer.form.guard == options.guard for layer in fusion.layers) else None
