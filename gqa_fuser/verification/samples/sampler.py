"""Make the samples for one graph: some for calibration, and others for the loss."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.analysis.tensor_info import FLOATS, INTEGERS
from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.files.tokenizer import tokenized_lines
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import Step
from gqa_fuser.verification.generator import Batch, Generator, continues, fitted, predicts_tokens, vocabulary
from gqa_fuser.verification.loss import Reference, SampleSet

_ROWS = 4
_LENGTH = 64  # of a row of sampled text
_MOST_GIVEN_TOKENS = 1024
_MOST_KEPT_BYTES = 600 * 10**6  # a larger model is never in memory whole just to be measured
_FED_BY_OTHERS = {Role.EMBEDDINGS, Role.ENCODER_STATES, Role.UNKNOWN}


def fits_in_memory(facts: Facts) -> bool:
    return facts.index.model.weight_bytes <= _MOST_KEPT_BYTES


class Sampler:
    """Makes a graph's samples. They depend on the graph and on the files beside it, and on no option."""

    def __init__(self, facts: Facts, config: Config) -> None:
        self._facts = facts
        self._config = config

    @property
    def can_generate(self) -> bool:
        facts = self._facts
        signature = facts.signature
        tokens = signature.tokens
        if tokens is None or facts[tokens].dtype not in INTEGERS or len(facts[tokens].dims) != 2:
            return False
        read = {role for tensor, role in signature.roles.items() if tensor in facts.reads(signature.logits)}
        is_alone = read.isdisjoint(_FED_BY_OTHERS) and not signature.of_kind(StateKind.CROSS)
        return is_alone and continues(facts) and predicts_tokens(facts)

    def calibration(self, given: Path | None) -> SampleSet:
        if given is None:
            return self._drawn[0]
        tokens = [token for line in self._lines(given) for token in line]
        if len(tokens) < _LENGTH:
            raise InputError(f"Calibration needs {_LENGTH} tokens or more, and the text has {len(tokens)}.")
        _, length = fitted(self._facts, 1, _LENGTH)
        return SampleSet([Batch(np.resize(tokens, fitted(self._facts, len(tokens) // length, length)))], "given")

    def reference(self, given: Path | None = None) -> Reference:
        if given is None:
            return Reference.of(Generator(self._facts, fits_in_memory(self._facts)), self._drawn[1])
        batches = [Batch(self._as_rows(line)) for line in self._lines(given)]
        return Reference.of(Generator(self._facts, keeps=True), SampleSet(batches, "given"))

    def _lines(self, path: Path) -> list[list[int]]:
        lines = tokenized_lines(path, self._config, _MOST_GIVEN_TOKENS)
        largest, known = max(map(max, lines)), vocabulary(self._facts)
        if largest >= known:
            raise InputError(f"The tokenizer gives token {largest}, and the model takes {known} only.")
        return lines

    def _as_rows(self, line: Sequence[int]) -> Array:
        rows, length = fitted(self._facts, 1, len(line))
        return np.tile(np.resize(line, length), (rows, 1))

    @cached_property
    def _drawn(self) -> list[SampleSet]:
        facts = self._facts
        random = np.random.default_rng(0)
        if facts.signature.tokens is None:
            return [SampleSet([Batch(given=self._noise(random))], "random") for _ in range(2)]
        _, length = fitted(facts, _ROWS, _LENGTH)
        shape = fitted(facts, _ROWS * _LENGTH // length, _LENGTH)
        batches = [Batch(random.integers(0, vocabulary(facts), shape)) for _ in range(2)]
        start = self._config.entries.get("bos_token_id")
        for batch in batches if isinstance(start, int) and 0 <= start < vocabulary(facts) else ():
            assert batch.tokens is not None
            batch.tokens[:, 0] = start
        if not self.can_generate or not fits_in_memory(facts):
            return [SampleSet([batch], "random") for batch in batches]
        generator = Generator(facts, keeps=True)
        for batch in batches:
            assert batch.tokens is not None
            run = generator.start(batch)
            for end in range(1, shape[1]):
                generator.advance([run], [end])
                logits_bv = run.outputs[facts.signature.logits.name][:, -1, : vocabulary(facts)]
                batch.tokens[:, end] = (logits_bv + random.gumbel(size=logits_bv.shape)).argmax(axis=1)
        return [SampleSet([batch], "sampled") for batch in batches]

    def _noise(self, random: np.random.Generator) -> dict[str, Array]:
        infos = {tensor.name: self._facts[tensor] for tensor in self._facts.index.main.inputs}
        shapes = {name: Step.plain(1, _LENGTH, 0).shape(info.shape or ()) for name, info in infos.items()}
        return {
            name: random.normal(size=shape) if infos[name].dtype in FLOATS else np.ones(shape)
            for name, shape in shapes.items()
        }
