"""Make the two graphs that onnxruntime-genai runs out of a speech model's export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.errors import UsageError
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import pruned
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.genai.interface import shown
from gqa_fuser.layouts.genai.speech.cross_caches import given_caches, taken_caches, with_cross_caches
from gqa_fuser.layouts.genai.speech.export import EXPORT_AGAIN, SpeechExport
from gqa_fuser.lower.restrictions import ONE_TOKEN
from gqa_fuser.report import FuseReport
from gqa_fuser.verification.generator import encoder_inputs

_ONE_TOKEN = (
    "onnxruntime-genai feeds one decoder both the prompt and the later tokens, and the decoder with a past takes one "
    f"token a step, as older exports do. {EXPORT_AGAIN}"
)


@dataclass(frozen=True)
class SpeechGraphs:
    """The inputs and outputs still have the export's names, by which samples and partners are found."""

    encoder: Model
    decoder: Model
    features: str
    states: str
    cross: Sequence[tuple[str, str]]  # the encoder's output and the decoder's input, for each layer's keys and values


def rebuilt(export: SpeechExport) -> SpeechGraphs:
    encoder, first, later = export.encoder.facts, export.first.facts, export.later.facts
    given, taken = given_caches(first), taken_caches(later)
    _require_usual_caches(export, given, taken)
    states = encoder.signature.logits.name
    in_use = set(encoder.index.names)
    names = [unique(cache.name, in_use) for cache in given]
    joined = pruned(with_cross_caches(encoder, first, given, names), [states, *names])
    decoder = _decoder(export)
    for model in (joined, decoder):
        require_valid_rewrite(model)
    cross = [(name, cache.name) for name, cache in zip(names, taken, strict=True)]
    return SpeechGraphs(joined, decoder, export.features.name, states, cross)


def _require_usual_caches(export: SpeechExport, given: Sequence[Tensor], taken: Sequence[Tensor]) -> None:
    """genai allocates a cross cache beside each cache of the decoder's own, with the same heads and size."""
    first, later = export.first.facts, export.later.facts
    own = list(later.signature.presents)
    if not own or not len(given) == len(taken) == len(own) or len(encoder_inputs(first)) != 1:
        raise UsageError(
            f"onnxruntime-genai needs keys and values of cross attention for each layer. {export.later.name} has "
            f"{len(own)} caches of its own and takes {len(taken)} more, and {export.first.name} gives {len(given)}. "
            + EXPORT_AGAIN
        )
    shapes = [first[each].dims for each in given] + [later[each].dims for each in (*taken, *own)]
    if other := next((shape for shape in shapes if shape[1::2] != shapes[0][1::2]), None):
        raise UsageError(
            f"onnxruntime-genai gives all caches the same heads and size, and the decoder has {shown(shapes[0])} and "
            f"{shown(other)}. Leave --layout out."
        )


def _decoder(export: SpeechExport) -> Model:
    """The decoder with a past. On empty caches it takes the prompt too, which `check` confirms."""
    facts = export.later.facts
    signature = facts.signature
    if isinstance(signature.new, int):
        raise UsageError(_ONE_TOKEN)
    outputs = [signature.logits.name, *(present.name for present in signature.presents.values())]
    model = pruned(_counting_positions(facts), outputs)
    fed = {tensor.name for tensor in (signature.tokens, *(state.input for state in signature.states)) if tensor}
    for tensor in Index(model).main.inputs:
        if tensor.name not in fed:
            raise UsageError(
                f"onnxruntime-genai feeds a speech decoder only ids and caches, and {export.later.name} also reads "
                f"'{tensor.name}'. {EXPORT_AGAIN}"
            )
    return model


def require_prompts(decoder: FuseReport) -> None:
    """Raise if lifting has found that the decoder has no causal mask."""
    if any(each.code == ONE_TOKEN.code for each in decoder.restrictions):
        raise UsageError(_ONE_TOKEN)


def _counting_positions(facts: Facts) -> Model:
    """genai feeds no positions here, so a decoder that takes them counts on from its cache instead."""
    signature, model = facts.signature, facts.index.model.copy()
    counted = [tensor for tensor, role in signature.roles.items() if role in (Role.SLOTS, Role.POSITIONS)]
    if not counted:
        return model
    b = Builder(model.opset, facts.index.names, "gqa_fuser/positions")
    cache = next(iter(signature.presents))
    past = b.op("Gather", b.op("Shape", cache), signature.time_axis(cache))
    ids_shape = b.op("Shape", signature.tokens)
    positions_s = b.op("Range", past, b.op("Add", past, b.op("Gather", ids_shape, 1)), 1)
    for tensor in counted:
        positions = positions_s if signature.roles[tensor] is Role.SLOTS else b.op("Expand", positions_s, ids_shape)
        b.node("Cast", [positions], [tensor.name], to=facts[tensor].dtype or TensorProto.INT64)
    graph = model.proto.graph
    graph.node.extend(b.finish())
    for place in reversed(range(len(graph.input))):
        if graph.input[place].name in b.taken_over:
            del graph.input[place]
    return model
