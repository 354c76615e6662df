"""Compare the graphs that are made for onnxruntime-genai with the export, on their own weights."""

from __future__ import annotations

import itertools

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.layouts.genai.speech.audio import FRAMES
from gqa_fuser.layouts.genai.speech.export import EXPORT_AGAIN, SpeechExport
from gqa_fuser.layouts.genai.speech.graphs import SpeechGraphs
from gqa_fuser.probe.step import Step
from gqa_fuser.report import Scenario
from gqa_fuser.verification.comparison import measure_for
from gqa_fuser.verification.generator import encoder_inputs, vocabulary
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.one_run import compare_one_run
from gqa_fuser.verification.reduced_model import widened
from gqa_fuser.verification.staged_session import StagedSession, Values

_ROWS = 2
_STEPS = (0, 4, 5, 6)  # the tokens after each step: a prompt as long as Whisper's, and then one at a time


def compare_with_export(export: SpeechExport, graphs: SpeechGraphs) -> Scenario:
    """Raises VerificationError unless genai's steps give the logits that the export gives for all tokens at once."""
    random = np.random.default_rng(0)
    features = random.uniform(-1, 1, (_ROWS, export.mel_bins, FRAMES)).astype(np.float32)
    ids = random.integers(vocabulary(export.later.facts), size=(_ROWS, _STEPS[-1]))
    scenario = compare_one_run(
        lambda: _as_exported(export, features, ids),
        lambda: _as_genai_runs_it(export.later.facts, graphs, features, ids),
        measure_for(export.reference),
    )
    if scenario.status != "ok":
        raise VerificationError(
            f"As onnxruntime-genai runs them, {export.encoder.name} and {export.later.name} were not shown to give the "
            f"export's logits, so nothing was written: {scenario.detail or f'they differ by {scenario.error:.2g}'}. "
            + EXPORT_AGAIN
        )
    return Scenario("the graphs for genai", "ok", scenario.error)


def _as_exported(export: SpeechExport, features: Array, ids: Array) -> list[Array]:
    encoder, decoder = export.encoder.facts, export.reference
    states = _run(encoder.index.model, {export.features.name: features})[encoder.signature.logits.name]
    session = ModelSession(decoder, widened=True)
    given = session.runner.first_states(_ROWS, 0, 0, 0) | {encoder_inputs(export.first.facts)[0].name: states}
    outputs = _run(decoder.index.model, session.feeds(Step.plain(_ROWS, ids.shape[1], 0), ids, given))
    return [states, outputs[export.first.facts.signature.logits.name]]


def _as_genai_runs_it(later: Facts, graphs: SpeechGraphs, features: Array, ids: Array) -> list[Array]:
    signature = later.signature
    assert signature.tokens
    encoded = _run(graphs.encoder, {graphs.features: features})
    feeds = ModelSession(later, widened=True).runner.first_states(_ROWS, 0, 0, 0)
    feeds |= {taken: encoded[given] for given, taken in graphs.cross}
    logits = []
    for start, end in itertools.pairwise(_STEPS):
        feeds[signature.tokens.name] = ids[:, start:end].astype(numpy_type(later[signature.tokens].dtype))
        outputs = _run(graphs.decoder, feeds)
        feeds |= {past.name: outputs[present.name] for past, present in signature.presents.items()}
        logits.append(outputs[signature.logits.name])
    return [encoded[graphs.states], np.concatenate(logits, axis=1)]


def _run(model: Model, feeds: Values) -> Values:
    """One step in float32, with a few of the weights in memory at a time."""
    (outputs,) = StagedSession(widened(model), keeps=False).run_all([feeds])
    return outputs
