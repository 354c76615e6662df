"""The options that a folder's own genai_config.json implies."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.facts.inference import Facts
from gqa_fuser.files.config import Config
from gqa_fuser.layouts.genai.builder import decoder_of
from gqa_fuser.layouts.genai.files import is_named_decoder, is_other_graph
from gqa_fuser.layouts.genai.providers import PROVIDERS, is_capturing, listed_providers, target_of
from gqa_fuser.layouts.genai.values import CONFIG
from gqa_fuser.options import Options, names_a_target
from gqa_fuser.ort.kernel import Kernel, find_target
from gqa_fuser.passes.attention.plan import DTYPES
from gqa_fuser.passes.base import Subject


def for_one_graph(options: Options, original: Subject) -> Options:
    """For a graph that is written to a folder by itself. It is the decoder, unless the config gives it another job."""
    config = Config.beside(original.model.path)
    if options.layout not in (None, "genai") or find_target(options.target).name not in PROVIDERS:
        return options
    if config.read(CONFIG) is None or is_other_graph(config, original.model.path):
        return options
    return _for_the_decoder(options, original, config)


def for_one_of_several(options: Options, original: Subject) -> Options:
    """For a graph of a folder that is written whole. The config stays, so it says which graph genai runs."""
    config = Config.beside(original.model.path)
    if options.layout not in (None, "genai"):
        return options
    if config.read(CONFIG) is None or not is_named_decoder(config, original.model.path):
        return replace(options, layout=None)
    return _for_the_decoder(options, original, config)


def _for_the_decoder(options: Options, original: Subject, config: Config) -> Options:
    """It is written for genai and, unless the caller names a target, for the config's provider."""
    options = replace(options, layout="genai")
    if names_a_target(options):
        return options
    decoder = decoder_of(config.read(CONFIG) or {})
    target = target_of(listed_providers(decoder))
    return (
        options if _has_no_kernel(target, original.facts) and not options.precision else replace(options, target=target)
    )


def _has_no_kernel(target: str, facts: Facts) -> bool:
    """Then onnxruntime gives the operator to the CPU provider."""
    kernel = Kernel(find_target(target), None)
    types = {DTYPES[state.dtype] for state in facts.signature.caches.values() if state.dtype in DTYPES}
    return any(kernel.status(each) == "error" for each in types)


def captures(original: Subject, options: Options) -> bool:
    """Whether the model is captured on the target now: by its record or, if it is written for genai, by its config."""
    target = find_target(options.target).name
    record = original.facts.recorded.record
    if record and record.captures and record.target == target:
        return True
    settings = Config.beside(original.model.path).read(CONFIG) if options.layout == "genai" else None
    return settings is not None and is_capturing(listed_providers(decoder_of(settings)), target)
