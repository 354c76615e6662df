"""The options and the caller that a folder's own genai_config.json implies."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import GENAI, declared_caller, or_anyone
from gqa_fuser.files.config import number
from gqa_fuser.files.json_file import entry
from gqa_fuser.graph.ops import GQA
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts.genai.existing_config import decoder_of, is_named_decoder, is_other_graph
from gqa_fuser.layouts.genai.json_values import CONFIG
from gqa_fuser.layouts.genai.providers import PROVIDERS, listed_providers, target_of
from gqa_fuser.lower.plan import DTYPES
from gqa_fuser.runtime.kernel import Kernel, find_target


def for_one_graph(settings: Settings, original: Decoder) -> Settings:
    """The settings for a graph that is written to a folder alone. It is genai's decoder unless the config differs."""
    options, config = settings.options, settings.config
    if options.layout not in (None, "genai") or find_target(options.target).name not in PROVIDERS:
        return settings
    if config.read(CONFIG) is None or is_other_graph(config, original.model.path):
        return settings
    return _for_the_decoder(settings, original)


def for_one_of_several(settings: Settings, original: Decoder) -> Settings:
    """The settings for one graph of a folder that is written whole. The config says which graph genai runs."""
    if settings.options.layout not in (None, "genai"):
        return settings
    if settings.config.read(CONFIG) is None or not is_named_decoder(settings.config, original.model.path):
        options = replace(settings.options, layout=None)
        return replace(settings, options=options, caller=declared_caller(options))
    return _for_the_decoder(settings, original)


def _for_the_decoder(settings: Settings, original: Decoder) -> Settings:
    """The settings for genai's decoder. The target is the config's provider, unless the options name one."""
    config = settings.config.read(CONFIG) or {}
    options = replace(settings.options, layout="genai")
    is_on_target = True
    if options.target is None:
        target = target_of(listed_providers(decoder_of(config)))
        is_on_target = bool(options.precision) or not _has_no_kernel(target, original.facts)
        options = replace(options, target=target) if is_on_target else options
    # An input with the operator has genai's reading of the mask already. Any other served plain sessions too.
    has_operator = any(node.op == GQA for node in original.facts.index.nodes())
    if has_operator or not settings.caller.is_unknown:
        return replace(settings, options=options, caller=GENAI)
    shares = is_on_target and not entry(config, "model", "draft") and not _searches_beams(config)
    return replace(settings, options=options, caller=replace(or_anyone(GENAI), shares_buffers=shares))


def _searches_beams(config: dict[str, Any]) -> bool:
    return (number(entry(config, "search", "num_beams")) or 1) > 1


def _has_no_kernel(target: str, facts: Facts) -> bool:
    """True if the target rejects the caches' type, so that onnxruntime would run the operator on the CPU."""
    kernel = Kernel(find_target(target), None)
    types = {DTYPES[state.dtype] for state in facts.signature.caches.values() if state.dtype in DTYPES}
    return any(kernel.status(each) == "error" for each in types)
