"""The passes that hold the rewritten model against the input: exactly, or by measuring the loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.decompositions.stacked_rotary import unstacked
from gqa_fuser.errors import InputError, UsageError, VerificationError
from gqa_fuser.files.config import Config
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lower.risks import model_risks
from gqa_fuser.quantization.half_advice import overflow_advice
from gqa_fuser.quantization.samples import Samples, samples_of
from gqa_fuser.report import PassReport, Scenario, VerifyReport
from gqa_fuser.runtime.session import CPU, CannotRun
from gqa_fuser.verification.generator import continues, most_tokens
from gqa_fuser.verification.loss import Reference
from gqa_fuser.verification.reduced_model import is_large
from gqa_fuser.verification.rewrite_check import EarlyRun, check_whole
from gqa_fuser.verification.samples.drafts import is_noise
from gqa_fuser.verification.samples.sampler import Sampler

_ROUNDS = "The model quantizes activations with one scale for a whole tensor, so any rewrite moves its logits"
_LARGE = {"KL divergence": 1.0, "relative error": 0.5}  # a small model in 4 bits stays well below these


class EarlyRunPass(Pass):
    """Starts to run the input for `ComparePass`. It follows lifting, which is the last pass to add to its analysis."""

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        has_blocks = any(isinstance(layer, AttentionBlock) for layer in decoder.layers.values())
        if not settings.options.verify or not has_blocks:
            return False
        return decoder.reference.facts.signature.tokens is not None and not is_large(decoder.reference.model)

    def run(self) -> Decoder:
        with attempt("to run the original early"):
            return replace(self.decoder, early_run=EarlyRun(self.decoder.reference.facts))
        return self.decoder


class ComparePass(Pass):
    """Raises VerificationError unless the exact passes have left a valid model that agrees with the input."""

    def run(self) -> Decoder:
        decoder = self.decoder
        require_valid_rewrite(decoder.model)
        is_same = not decoder.is_changed and decoder.model.node_count == decoder.reference.model.node_count
        if is_same or not self.settings.options.verify:
            decoder.close()
            return decoder
        before = decoder.reference.facts
        risks = model_risks(decoder.facts) or ()
        compared = check_whole(before, decoder.facts, risks, self.settings.progress, early=decoder.early_run)
        decoder.close()
        verification = "; ".join(filter(None, (decoder.report.verification, compared.summary)))
        decoder = decoder.reporting(scenarios=compared.scenarios, verification=verification)
        return self._with_rounding_loss(decoder, before) if before.quantizes_activations else decoder

    def _with_rounding_loss(self, decoder: Decoder, before: Facts) -> Decoder:
        """With one scale for a whole tensor, the least change in one value can move the rounding of all others."""
        with attempt("to measure the loss") as outcome:
            loss = Samples(before, self.settings).loss(decoder.facts)
            return decoder.reporting(loss=loss, passes=(*decoder.report.passes, PassReport("rounding", (_ROUNDS,))))
        raise VerificationError(
            f"{_ROUNDS}, and by how much cannot be measured: {outcome.reason}. Fuse the model before it is quantized, "
            "or pass --no-verify."
        )


class LossPass(Pass):
    """Measures what all the lossy passes have lost together."""

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return decoder.exact is not None and settings.options.verify

    def run(self) -> Decoder:
        decoder = self.decoder
        warnings = decoder.report.warnings
        samples = samples_of(decoder, self.settings)
        with attempt("to measure the loss") as outcome:
            loss = samples.loss(decoder.facts, self.settings.lossy_partners)
            warnings += tuple(
                f"The samples are less like real inputs than they could be. {each}" for each in samples.problems
            )
            if math.isinf(loss.largest):
                raise VerificationError(
                    "The model gives NaN or infinity in that precision, so nothing was written. "
                    + overflow_advice(self.settings)
                )
            if loss.divergence > _LARGE[loss.measure] and not is_noise(loss.made_up):
                warnings += ("The loss is large. Try more bits, or --exclude the layers that suffer most.",)
            return decoder.reporting(loss=loss, warnings=warnings)
        return decoder.reporting(warnings=(*warnings, f"The loss was NOT measured: {outcome.reason}."))


class LossMeter:
    """Measures one model against another, both on the CPU. Several precisions of one original share its run."""

    def __init__(self, prompts: Path | None, most: float | None) -> None:
        self._prompts = prompts
        self._most = most
        self._references: dict[tuple[Path | None, int], tuple[Sampler, Reference]] = {}  # only the last is kept

    def __call__(self, original: Model, other: Model, lossy_partners: Sequence[Model] = ()) -> VerifyReport:
        before, after = (derive(unstacked(model, Config.beside(model.path))) for model in (original, other))
        if len({_token_interface(before), _token_interface(after)}) > 1:
            raise UsageError("The models do not take the same kind of tokens, so they cannot be compared.")
        if continues(before) and not continues(after):
            raise UsageError("The second model cannot continue from its own cache as the first does.")
        try:
            sampler, reference = self._reference(before, original.path, most_tokens(after))
            loss = sampler.behind(lossy_partners, reference).loss(after)
        except CannotRun as error:
            raise InputError(f"The loss cannot be measured, since a model does not run on the CPU: {error}") from error
        limit = self._most or 0.0
        if math.isinf(loss.largest):
            scenario = Scenario("divergence", "failed", detail="a model gives NaN or infinity")
            return VerifyReport(CPU, limit, loss.measure, (scenario,))
        scenario = Scenario("divergence", "wrong" if 0 < limit < loss.largest else "ok", loss.largest)
        return VerifyReport(CPU, limit, loss.measure, (scenario,), loss=loss)

    def _reference(self, original: Facts, path: Path | None, longest: int) -> tuple[Sampler, Reference]:
        if path is None or (path, longest) not in self._references:
            self._references.clear()
            sampler = Sampler.for_loss(original, Config.beside(path), self._prompts, longest)
            self._references[path, longest] = sampler, sampler.reference()
        return self._references[path, longest]


def _token_interface(facts: Facts) -> tuple[Size | None, ...] | None:
    """The shape of one token in the model's input: empty for a token id, and the channels for an embedding."""
    tokens = facts.signature.tokens
    return facts[tokens].dims[2:] if tokens else None
