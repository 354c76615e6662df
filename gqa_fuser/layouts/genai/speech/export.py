"""Find the graphs of a speech model among those of a folder, by what they take and give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import listing
from gqa_fuser.files.read import load
from gqa_fuser.graph.branches import taking
from gqa_fuser.graph.index import Tensor
from gqa_fuser.layouts.dtypes import DTYPES, split_name
from gqa_fuser.layouts.genai.speech.audio import FRAMES, STATES
from gqa_fuser.verification.generator import cross_caches, encoder_inputs, takes_ids

_FEATURE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)  # those that genai's processor gives
EXPORT_AGAIN = "Export the model with `optimum-cli export onnx`, or leave --layout out."


@dataclass(frozen=True)
class Part:
    name: str  # of the folder's graph that it is, or is a branch of
    facts: Facts


@dataclass(frozen=True)
class SpeechExport:
    encoder: Part
    first: Part  # takes the prompt and the encoder's states, and makes the cross caches
    later: Part  # goes on from the caches
    reference: Facts  # the graph of `first`, as the folder has it
    mel_bins: int

    @property
    def features(self) -> Tensor:
        return self.encoder.facts.index.main.inputs[0]


def find_speech(graphs: Mapping[str, Path]) -> SpeechExport | None:
    """None if no graph reads an encoder's output. Raises UsageError for an encoder-decoder that genai cannot run."""
    parts = [Part(name, derive(load(graphs[name]))) for name in _most_precise(list(graphs))]
    decoders = [part for part in parts if encoder_inputs(part.facts) or cross_caches(part.facts)]
    if not decoders:
        return None
    encoder = _only([part for part in parts if part not in decoders and _hears(part.facts)], "encoders")
    if encoder is None:
        raise UsageError(
            "--layout genai takes an encoder-decoder only if it is built like Whisper, and none of "
            f"{listing([part.name for part in parts])} is an encoder that takes [batch, mel bins, {FRAMES}] and gives "
            f"[batch, {STATES}, channels]. Leave --layout out."
        )
    first, later, reference = _decoders(decoders)
    for part in (encoder, first, later):
        if part.facts.fusion:
            raise UsageError(f"gqa-fuser has rewritten {part.name} already. Give --layout genai the export itself.")
    return SpeechExport(encoder, first, later, reference, _mel_bins(encoder.facts))


def _most_precise(names: list[str]) -> list[str]:
    """A published folder has each graph in several precisions."""
    best = min((split_name(name)[1] for name in names), key=DTYPES.index)
    return [name for name in names if split_name(name)[1] is best]


def _only(parts: list[Part], kind: str) -> Part | None:
    if len(parts) > 1:
        names = listing([part.name for part in parts])
        raise UsageError(f"--layout genai writes one speech model, and {names} are all {kind}. Choose with --only.")
    return parts[0] if parts else None


def _hears(facts: Facts) -> bool:
    """True if the graph takes and gives what genai allocates for Whisper's encoder."""
    inputs = facts.index.main.inputs
    if len(inputs) != 1:
        return False
    features, states = facts[inputs[0]], facts[facts.signature.logits]
    if len(features.dims) != 3 or len(states.dims) != 3 or not features.dtype == states.dtype in _FEATURE_TYPES:
        return False
    sizes = ((features.dims[2], FRAMES), (states.dims[1], STATES))
    return all(size == wanted for size, wanted in sizes if isinstance(size, int))


def _mel_bins(encoder: Facts) -> int:
    bins = encoder[encoder.index.main.inputs[0]].dims[1]
    found = bins if isinstance(bins, int) else Config.beside(encoder.index.model.path).count("num_mel_bins")
    if found is None:
        raise UsageError("Neither the encoder nor config.json gives the number of mel bins. Add num_mel_bins there.")
    return found


def _decoders(parts: list[Part]) -> tuple[Part, Part, Facts]:
    """The graphs for the prompt and for the later steps: two of the folder, or else the branches of a merged one."""
    plain = [part for part in parts if takes_ids(part.facts) and not part.facts.signature.branch]
    first = _only([part for part in plain if not part.facts.signature.states], "decoders for the prompt")
    later = _only([part for part in plain if cross_caches(part.facts)], "decoders with a past")
    if first and later:
        return first, later, first.facts
    merged = _only([part for part in parts if part.facts.signature.branch], "merged decoders")
    if merged is None:
        raise UsageError(
            "--layout genai needs a merged decoder, or one for the prompt and one with a past, and has only "
            f"{listing([part.name for part in parts])}. {EXPORT_AGAIN}"
        )
    return *_branches(merged), merged.facts


def _branches(merged: Part) -> tuple[Part, Part]:
    facts = merged.facts
    if facts.fusion:  # its record speaks of both branches
        return merged, merged
    choices = [node for node in facts.index.main.nodes if node.op == "If"]
    bodies = [
        body
        for node in choices
        if facts.signature.branch in facts.reads(node.required(0))
        for body in node.bodies.values()
    ]
    parts = [Part(merged.name, derive(taking(body))) for body in bodies]
    first = [part for part in parts if encoder_inputs(part.facts) and not part.facts.signature.states]
    later = [part for part in parts if cross_caches(part.facts)]
    if len(parts) != 2 or not len(first) == len(later) == 1:
        raise UsageError(f"{merged.name} does not have one branch for the prompt and one with a past. {EXPORT_AGAIN}")
    return first[0], later[0]
