"""The pass."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.recorded_signature import input_roles
from gqa_fuser.analysis.tokenwise import varies_by_token
from gqa_fuser.decompositions.decompose import require_editable
from gqa_fuser.emit.mask_conventions import inputs_for
from gqa_fuser.errors import UsageError, VerificationError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step
from gqa_fuser.report import FuseReport
from gqa_fuser.transforms.regions import Region
from gqa_fuser.transforms.resizing import has_open_sizes
from gqa_fuser.transforms.skip_padding.find import find_regions, products_in
from gqa_fuser.transforms.skip_padding.writing import Writer
from gqa_fuser.transforms.skips import find_skips


class SkipPaddingPass(Rewrite):
    name = "skip_padding"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.skip_padding

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        self._regions, self._reasons = _required_regions(decoder.facts)
        self._places: dict[tuple[str, ...], dict[bool, tuple[str, str]]] = {}  # by the scope's path, and by `compact`

    def rewrite(self) -> Model:
        if not self._regions:
            return self.decoder.model
        facts = self.decoder.facts
        index = facts.index
        own = facts.fusion
        assert own
        form = next((layer.form for layer in own.layers), None)
        additions = {}
        for number, (scope, region) in enumerate(self._regions.items()):
            b = Builder(index.model.opset, index.names, f"gqa_fuser/skip_padding_{number}")
            writer = Writer(inputs_for(form, b, facts, scope, facts.past(scope), from_mask=True), region)
            writer.write()
            self._places[scope.path] = {compact: writer.places(compact) for compact in (False, True)}
            additions[scope] = b.finish()
        model = splice(index, additions)
        # The mask now selects among the tokens, which could be taken for another role.
        model = model.annotated(inputs=own.inputs or input_roles(facts.signature))
        return model.annotated(skips=len(find_skips(self.decoder.rewritten_as(model).facts)))

    def check(self, rewritten: Decoder) -> None:
        """The places alone. What runs between the moves is for the comparison of the whole model."""
        evaluator = Evaluator(rewritten.facts)
        for scope in rewritten.facts.index.main.walk():
            own = evaluator.for_past(rewritten.facts.past(scope)).for_guarded()
            steps = [step for step in own.padded_steps() if not step.past or step.valid[:, -1].all()]
            for compact, names in self._places.get(scope.path, {}).items():
                if all(name in scope.tensors for name in names):
                    cut = own.unaudited_cut(scope, [scope.tensors[name] for name in names])
                    if not all(_keeps_the_tokens(step, compact, *own.run(cut, step)) for step in steps):
                        raise VerificationError("The wrong tokens are skipped. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        if not self._regions:
            return ("The graph takes one token a step, so it has no padding to skip",)
        facts = self.decoder.facts
        skipping = sum(len(products_in(facts, region.reads)) for region in self._regions.values())
        products = products_in(facts, facts.index.nodes())
        by_token = [node for node in products if varies_by_token(facts, node.output)]
        return (f"{skipping} of {len(by_token)} products with weights run on the unpadded tokens only",)

    def report(self, report: FuseReport) -> FuseReport:
        warnings = [f"Some products still run on the padding: {reason}." for reason in self._reasons[:1]]
        return replace(super().report(report), warnings=(*report.warnings, *warnings))


def _required_regions(facts: Facts) -> tuple[dict[Scope, Region], list[str]]:
    if facts.signature.new == 1:  # a graph for later steps has no padding to skip, and still needs its partner's form
        return {}, []
    _require_a_padding_mask(facts)
    regions, reasons = find_regions(facts, list(filter(_is_editable, facts.index.main.walk())))
    if not regions:
        reason = reasons[0] if reasons else "no weights are proven to be applied to each token alone"
        raise UsageError(f"--skip-padding finds nothing that can do without the padding: {reason}. Leave it out.")
    return regions, reasons


def _require_a_padding_mask(facts: Facts) -> None:
    signature = facts.signature
    if signature.mask is None or facts[signature.mask].shape != (signature.batch, signature.total):
        raise UsageError("--skip-padding needs a mask with one entry for each past and each new token. Leave it out.")
    if not has_open_sizes(facts):
        raise UsageError("--skip-padding needs a model that takes any number of rows and tokens. Leave it out.")


def _is_editable(scope: Scope) -> bool:
    with attempt("to skip the padding in a subgraph") as outcome:
        require_editable(scope)
    return outcome.refused is None


def _keeps_the_tokens(step: Step, compact: bool, dropping_1n2: Array, restoring_bs2: Array) -> bool:
    """Whether just the unpadded tokens are kept, and each comes back to its place."""
    counts_b1 = step.valid.sum(axis=1, keepdims=True)
    valid_bs = np.arange(step.new) < counts_b1 if compact else step.valid
    places_bs2 = dropping_1n2[restoring_bs2[..., 0], restoring_bs2[..., 1]]
    is_complete = dropping_1n2.shape[1] == np.maximum(counts_b1, 1).sum()
    return bool(is_complete) and np.array_equal(places_bs2[valid_bs], np.argwhere(valid_bs))
