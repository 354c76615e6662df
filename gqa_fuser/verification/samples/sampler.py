"""Make the samples for one graph: some for calibration, and others for the loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import listing
from gqa_fuser.files.tokenizer import require_tokenizer
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.model import Model
from gqa_fuser.options import Progress
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.generator import Batch, cross_caches, encoder_inputs, takes_ids
from gqa_fuser.verification.loss import Reference, SampleSet
from gqa_fuser.verification.samples.drafter import Drafter
from gqa_fuser.verification.samples.drafts import Draft, Drafts, Request
from gqa_fuser.verification.samples.ensemble import Ensemble
from gqa_fuser.verification.samples.given import holds_arrays, read_arrays, read_lines
from gqa_fuser.verification.samples.partners import Partners
from gqa_fuser.verification.samples.prompts import OPEN

_MOST_KEPT_BYTES = 600 * 10**6  # a larger model is in memory whole only if nothing else will do


@dataclass(frozen=True)
class _Drawn:
    calibration: SampleSet
    held_out: SampleSet
    held_out_drafts: Sequence[Draft]
    specials: Sequence[Batch]
    partners: Partners  # those that it runs with


class Sampler:
    """Makes a graph's samples, out of the files beside it and the user's file, if one is `given`."""

    def __init__(
        self,
        facts: Facts,
        config: Config,
        given: Path | None,
        progress: Progress,
        partners: Sequence[Model] | None = None,
    ) -> None:
        self._facts = facts
        self._partners = Partners(facts, config, partners)
        self._config = config
        self._given = given
        self._progress = progress
        self._longest = MAX_POSITIONS
        self._is_for_loss = False
        self._may_sample = False  # even if it is not kept
        self._problems: list[str] = []
        self._ensemble: Ensemble | None = None
        self._drawn: _Drawn | None = None
        # Only the model itself can answer what the user gives its encoder.
        answers = given is not None and bool(encoder_inputs(facts) or cross_caches(facts))
        self.keeps = answers or facts.index.model.weight_bytes <= _MOST_KEPT_BYTES

    @staticmethod
    def for_loss(facts: Facts, config: Config, given: Path | None, longest: int) -> Sampler:
        """One whose `reference` has all that is given, in rows of at most `longest` tokens."""
        sampler = Sampler(facts, config, given, lambda stage, done, total: None)
        sampler._is_for_loss = True
        sampler._longest = longest
        sampler.keeps |= given is not None
        return sampler

    @property
    def problems(self) -> list[str]:
        """Why the samples so far are less like real inputs than they could be."""
        return list(dict.fromkeys(self._problems))

    def calibration(self, may_sample: bool = False) -> SampleSet:
        """With `may_sample`, even a large model samples, if there is no tokenizer to give it text."""
        if may_sample and not self._may_sample:
            self._may_sample = True
            if self._drawn and self._drawn.calibration.text == "random":
                self._drawn = None
        return self._samples().calibration

    def long_calibration(self) -> tuple[Sequence[Batch], Sequence[Batch]]:
        """Thousands of tokens, where they can be had: those of `calibration` that still count, and the others."""
        short = self.calibration(may_sample=True)
        partners = self._samples().partners
        drafter = self._drafter(partners)
        is_given = short.text == "given"
        has_more = drafter.texts.are_ids and (is_given or drafter.texts.prompts.has_text or self.keeps)
        if not has_more or partners.encoded or (self._given and not is_given):
            return short.batches, ()
        ensemble = self._ensemble or Ensemble(partners, self.keeps)
        drafts = drafter.draft(replace(self._requests()[0], is_long=True)).drafts
        batches = ensemble.batches([self._filled(ensemble, draft, drafter, seed=2) for draft in drafts])
        ensemble.free_partners()
        return () if is_given else short.batches, batches

    def specials(self) -> Sequence[Batch]:
        """A row that has the start token and then the other special tokens, if the model has any."""
        return self._samples().specials

    def reference(self) -> Reference:
        """What the graph gives on the samples that calibration has not seen. This frees its weights."""
        held_out = self._samples().held_out
        ensemble, self._ensemble = self._ensemble or Ensemble(self._samples().partners, self.keeps), None
        return Reference.of(ensemble.generator(self._facts), held_out)

    def behind(self, lossy_partners: Sequence[Model], reference: Reference) -> Reference:
        """The reference with the same tokens, and the inputs that these forms of the graph's partners give for them.

        A loss against it is that of all the graphs together, such as a quantized encoder and its decoder.
        """
        drawn = self._samples()
        if not lossy_partners or not drawn.partners.has_any:
            return reference
        partners = drawn.partners.replaced_by(lossy_partners)
        anew = self._drafter(partners).draft(self._requests()[1]).drafts
        if len(anew) != len(drawn.held_out_drafts):
            raise CannotRun("a converted graph beside it fails on the samples")
        pairs = zip(anew, drawn.held_out_drafts, strict=True)
        batches = Ensemble(partners, self.keeps).batches(
            [replace(new, ids=old.ids, counted=old.counted) for new, old in pairs]
        )
        return replace(reference, samples=replace(reference.samples, batches=batches))

    def _samples(self) -> _Drawn:
        if self._drawn is None:
            try:
                self._drawn = self._draw(self._partners)
            except CannotRun as error:
                if self._given:
                    raise InputError(f"The model fails on the samples in {self._given}: {error}.") from error
                if not self._partners.has_any:
                    raise
                self._problems.append(f"The model does not run together with the graphs beside it: {error}.")
                self._drawn = self._draw(Partners(self._facts, Config()))
        return self._drawn

    def _draw(self, partners: Partners) -> _Drawn:
        drafter = self._drafter(partners)
        parts = [drafter.draft(request) for request in self._requests()]
        if self._given and not drafter.has_read_lines and not holds_arrays(self._given):
            self._require_a_reader(self._given)
        self._ensemble = ensemble = Ensemble(partners, self.keeps)
        parts = self._sampled(ensemble, parts, drafter)
        calibration, held_out = (SampleSet(ensemble.batches(each.drafts), each.text, each.made_up) for each in parts)
        specials = ensemble.batches(_of_specials(parts[0].drafts[0], drafter))
        ensemble.free_partners()
        return _Drawn(calibration, held_out, parts[1].drafts, specials, partners)

    def _requests(self) -> tuple[Request, Request]:
        path = self._given
        calibration, held_out = Request(False, path), Request(True, path)
        if path is None:
            return calibration, held_out
        if not holds_arrays(path):
            require_tokenizer(self._config)
            lines = read_lines(path)
            if self._is_for_loss:
                return calibration, replace(held_out, lines=lines)
            return replace(calibration, lines=lines), held_out
        arrays = read_arrays(path)
        self._require_inputs(list(arrays), path)
        if self._is_for_loss:
            return calibration, replace(held_out, arrays=arrays)
        return replace(calibration, arrays=arrays, rows="first"), replace(held_out, arrays=arrays, rows="last")

    def _drafter(self, partners: Partners) -> Drafter:
        may_sample = self.keeps or self._may_sample
        return Drafter(partners, self._config, self._problems, self._longest, self.keeps, may_sample)

    def _filled(self, ensemble: Ensemble, draft: Draft, drafter: Drafter, seed: int) -> Draft:
        if draft.ids is None or OPEN not in draft.ids:
            return draft
        return ensemble.sampled(draft, drafter.texts.prompts.ends, seed, partial(self._progress, "Sampling"))

    def _sampled(self, ensemble: Ensemble, parts: Sequence[Drafts], drafter: Drafter) -> list[Drafts]:
        """Both parts with their OPEN tokens filled in. Rows of plain text go together, which halves the steps."""
        drafts = [list(part.drafts) for part in parts]
        first, second = (each[0] for each in drafts)
        if all(part.text == "sampled" for part in parts) and not first.given and not second.given:
            both = self._filled(ensemble, Draft(np.concatenate([first.ids, second.ids])), drafter, 0)
            drafts[0][0], drafts[1][0] = map(both.rows, np.split(np.arange(both.row_count), 2))
        return [
            replace(part, drafts=[self._filled(ensemble, draft, drafter, seed) for draft in own])
            for seed, (part, own) in enumerate(zip(parts, drafts, strict=True))
        ]

    def _require_inputs(self, names: Sequence[str], path: Path) -> None:
        inputs = [tensor.name for tensor in self._facts.index.main.inputs]
        if not set(names) <= set(inputs):
            inputs += [value.name for model in self._partners.neighbours for value in model.proto.graph.input]
        for name in names:
            if name not in inputs:
                raise InputError(
                    f"'{name}' in {path} is no input of the model, or of a graph beside it. Those are: "
                    f"{listing(sorted(dict.fromkeys(inputs), key=len))}."
                )

    def _require_a_reader(self, text: Path) -> None:
        """This graph has no use for the text. That is an error unless another graph of the model has."""
        if not self._partners.find(lambda other: takes_ids(other) and not encoder_inputs(other) + cross_caches(other)):
            raise UsageError(f"{text} cannot be used, since the model takes no text. Give its inputs in an .npz file.")


def _of_specials(model: Draft, drafter: Drafter) -> list[Draft]:
    """The first row of this draft, with the special tokens after its first one."""
    if model.ids is None or not drafter.texts.are_ids or not drafter.texts.prompts.specials:
        return []
    row = model.rows(np.array([0]))
    assert row.ids is not None
    specials = drafter.texts.prompts.specials[: row.ids.shape[1] - 1]
    row.ids[0, 1 : 1 + len(specials)] = specials
    return [row]
