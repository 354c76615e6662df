"""Stop onnxruntime-genai from running a padded batch for which the model differs from running each prompt alone.

genai pads a batch on the right, and adds the new tokens after the padding. Such a batch gets a guard. Where the
provider takes no guards, the model is declared for a batch of 1, which onnxruntime checks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx import TensorProto

from gqa_fuser.analysis.derive import derive, derive_rewritten
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.emit.guards import ViolationCounts
from gqa_fuser.emit.shims import Shims
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.layouts.genai.caches import with_sizes
from gqa_fuser.layouts.genai.generation_loop import is_counted, is_guarded
from gqa_fuser.layouts.genai.interface import DrivenModel
from gqa_fuser.layouts.genai.providers import ADVICE_TO_ALLOW_GUARDS
from gqa_fuser.layouts.job import LayoutJob
from gqa_fuser.lower import restrictions
from gqa_fuser.lower.host_copy import with_one_host_copy
from gqa_fuser.lower.release_gates import layers_by_scope
from gqa_fuser.report import Restriction
from gqa_fuser.runtime.session import small_session
from gqa_fuser.verification.comparison import rounds_activations
from gqa_fuser.verification.distance import largest_error
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.reduced_model import is_large, reduced_model
from gqa_fuser.verification.scenarios import ScenarioSpec

_PREFIX = "batch"  # in the names of the guard's tensors
_EQUAL = "give onnxruntime-genai one prompt at a time, or prompts of one length"
_ONE_ROW = "give onnxruntime-genai one prompt at a time, since this provider takes no guard that could check a batch"
_SHORT_BATCH = ScenarioSpec("short padded batch", ("11", "10"), (1,))
_LONG_BATCH = ScenarioSpec("long padded batch", ("1" * 140, "1" * 70 + "0" * 70), (1,))
_CHANNELS = 512  # how many of the logits are compared
_TOLERANCE = 5e-3  # relative. Positions that are off by one move far more
_ON_PADDING = {
    each.code
    for each in (restrictions.NO_PADDING, restrictions.PADDED_PAST, restrictions.WINDOW_GAP, restrictions.POSITIONS)
}
# genai rejects a second prompt on DirectML itself, and the config's context length ends before the angles change.
_KEPT_BY_THE_CONFIG = {each.code for each in (restrictions.CHUNK, restrictions.STALE_KEYS, restrictions.BATCH_ANGLES)}


@dataclass(frozen=True)
class _BatchGuard:
    """A check on a batch: the message that it raises with, and the function that writes its count of violations."""

    message: str
    count_faults: Callable[[ViolationCounts], str]


@dataclass(frozen=True)
class BatchPolicy:
    """What one folder does about padded batches: nothing, a guard, or a batch size fixed at 1."""

    rule: _BatchGuard | None  # the check that a guard is to make
    takes_one_row: bool  # the model is declared for a batch of 1, because it cannot have guards
    keeps: tuple[str, ...]  # the codes of the restrictions that genai cannot run into in this folder

    def applied_to(self, model: Model, job: LayoutJob) -> tuple[Model, tuple[Restriction, ...]]:
        """The model with the guard or the fixed batch size, and the restriction that this adds."""
        if self.takes_one_row:
            assert job.facts.signature.tokens
            one_row = with_sizes(model, {(job.facts.signature.tokens.name, 0): 1})
            return one_row, (Restriction(restrictions.PADDED_BATCH, _ONE_ROW),)
        if self.rule is None:
            return model, ()
        restriction = Restriction(restrictions.PADDED_BATCH, self.rule.message, is_guarded(job))
        if not restriction.enforced:
            return model, (restriction,)
        facts = derive(model)
        own = facts.fusion
        assert own
        if restriction in own.restrictions:  # the model is the one that was given
            return model, (restriction,)
        shims = Shims(facts, _PREFIX)
        for scope, layers in layers_by_scope(facts).items():
            shims.guard(layers, [(restriction, self.rule.count_faults(ViolationCounts(shims.inputs(scope))))])
        guarded = shims.finish(replace(own, restrictions=(*own.restrictions, restriction)))
        if job.settings.kernel.has_integers_on_device:
            guarded = with_one_host_copy(derive_rewritten(guarded, facts))
        return guarded, (restriction,)


def batch_guard_sources(facts: Facts) -> list[Tensor]:
    """The tensors at which the shims of a padded-batch guard start."""
    own = facts.fusion
    names = [each.source for each in own.shims if each.result.endswith(f"/{_PREFIX}")] if own else []
    return list(filter(None, map(facts.index.main.lookup, names)))


def plan_batches(job: LayoutJob, driven: DrivenModel, pad_token: int | None, has_encoder: bool) -> BatchPolicy:
    """Choose the policy for padded batches. Raises UsageError if genai could break a restriction unchecked."""
    # With an encoder, the prompts are a few fixed tokens. But Whisper has no mask, and may get text before them.
    has_fixed_prompts = has_encoder and job.facts.signature.mask is not None
    rule = None if has_fixed_prompts else _needed_guard(job, driven, pad_token)
    counts_padding = any(block.rotary and block.rotary.positions == "slots" for block in job.blocks)
    keeps = set() if counts_padding else {restrictions.POSITIONS.code}
    if is_guarded(job) or not job.options.guard:
        return BatchPolicy(rule, False, tuple(keeps))
    open_codes = {each.code for each in job.report.restrictions} - {*job.report.kept_by_consumer, *keeps}
    for each in job.report.restrictions:
        if each.code in open_codes - _ON_PADDING - _KEPT_BY_THE_CONFIG and not each.enforced:
            raise UsageError(
                f"onnxruntime-genai takes no guards here, and nothing else could check that {each.message}. "
                f"{ADVICE_TO_ALLOW_GUARDS}"
            )
    is_ragged = job.facts.signature.mask is not None and not is_counted(job)
    takes_one_row = not driven.takes_one_row and bool(rule or is_ragged or open_codes & _ON_PADDING)
    return BatchPolicy(None, takes_one_row, tuple(keeps | open_codes & (_ON_PADDING | _KEPT_BY_THE_CONFIG)))


def _needed_guard(job: LayoutJob, driven: DrivenModel, pad_token: int | None) -> _BatchGuard | None:
    if job.facts.signature.mask is None:
        if driven.takes_one_row or pad_token is None:
            return None
        return _BatchGuard(f"{_EQUAL}: the model reads no mask, so it would attend to padding", _pad_tokens(pad_token))
    if driven.picks_the_last_slot:
        return _BatchGuard(f"{_EQUAL}: the logits are those of the last slot", ViolationCounts.zeros_at_the_end)
    if any(block.rotary and block.rotary.positions == "slots" for block in job.blocks):
        return _BatchGuard(f"{_EQUAL}: the model counts padding among its positions", _gaps)
    forms = (layer.form for layer in job.report.layers if layer.form)
    masks = [block.mask for block, form in zip(job.blocks, forms, strict=True) if form.padding == "any"]
    window = min((mask.window for mask in masks if mask.window and mask.window_counts_padding), default=None)
    if window:
        return _BatchGuard(f"past {window} tokens, {_EQUAL}: the model's window counts padding", _gaps_beyond(window))
    if _moves_with_padding(job):
        return _BatchGuard(f"{_EQUAL}: the padding changes what this model gives for the later tokens", _gaps)
    if driven.has_planes:
        found = f"a prompt may not hold token {pad_token}, which onnxruntime-genai takes for padding in this model"
        return _BatchGuard(f"{found}. Choose another with --pad-token-id", _zeros_that_pad_nothing)
    return None


def _moves_with_padding(job: LayoutJob) -> bool:
    """Whether the input gives a padded row's later tokens other values than it gives that row alone.

    A convolution or a recurrent state takes the padding in. So may learned positions or a bias, which a run shows.
    """
    facts = job.facts
    has_states = bool(facts.signature.of_kind(StateKind.RECURRENT))
    if has_states or facts.signature.batch == 1 or rounds_activations(facts):
        return has_states
    # A window that is the operator's has a guard of its own, and a short scenario stays inside it.
    is_all_known = not any(block.mask.bias for block in job.blocks)
    scenario = _SHORT_BATCH if is_all_known else _LONG_BATCH
    with attempt("to compare a padded batch with its rows"):
        model = ModelSession(facts, widened=True, most_channels=_CHANNELS)
        model.session = small_session(reduced_model(facts, is_large(facts.index.model)))
        error = largest_error(model.runner.run_rows_alone(scenario), model.runner.run_scenario(scenario))
        return error > _TOLERANCE
    return False


def _pad_tokens(pad_token: int) -> Callable[[ViolationCounts], str]:
    """Count a violation if some prompts of a batch end in the pad token and others do not.

    Steps of one token do not count: a row that has ended gets a pad token at each of them.
    """

    def count_faults(counts: ViolationCounts) -> str:
        inputs = counts.inputs
        b = inputs.b
        ids_bs = b.cast(inputs.signature.tokens, TensorProto.INT64)
        # The beams of one prompt are a batch too, and end alike.
        ends_padded_b1 = inputs.ones(b.op("Equal", b.slice(ids_bs, -1, ENDLESS), pad_token))
        padded = counts.total(ends_padded_b1)
        others = b.op("Sub", inputs.size(inputs.signature.batch), padded)
        return counts.both(padded, others, b.op("Sub", counts.new, 1))

    return count_faults


def _gaps(counts: ViolationCounts) -> str:
    return counts.any(counts.tokens_after_zeros_bt())


def _gaps_beyond(window: int) -> Callable[[ViolationCounts], str]:
    return lambda counts: counts.both(_gaps(counts), counts.count(counts.inputs.b.op("Greater", counts.ends, window)))


def _zeros_that_pad_nothing(counts: ViolationCounts) -> str:
    inputs = counts.inputs
    last_column = counts.zeros_at_the_end()
    is_prompt = inputs.ones_unless(inputs.b.op("Greater", inputs.width, counts.new))
    in_every_row = inputs.ones(inputs.b.op("Equal", last_column, inputs.size(inputs.signature.batch)))
    return counts.both(is_prompt, counts.either(in_every_row, _gaps(counts)))
