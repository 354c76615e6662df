"""Which reading of a layer to write: the one with a notion of padding, or its fallback with a verbatim mask."""

from __future__ import annotations

from gqa_fuser.analysis.signature import Signature, StateKind
from gqa_fuser.analysis.size import Size
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.settings import Settings
from gqa_fuser.runtime.targets import Feature


def choose_reading(block: AttentionBlock, signature: Signature, settings: Settings) -> AttentionBlock:
    """The block or its fallback, whichever is to be written. Raises Refuse if the target can compute neither."""
    if block.fallback and _fallback_is_better(block, block.fallback, signature, settings):
        block = block.fallback
    if block.leak and not block.mask.verbatim and not signature.of_kind(StateKind.RECURRENT):
        raise Refuse(Code.PADDING_LEAK, block.leak)
    if block.pads_values:
        _require_gain(block, settings)
    verbatim = block.mask.verbatim
    if verbatim and is_non_causal(block, signature.new) and not settings.takes_non_causal:
        needs = _causal_0(settings)
        if verbatim.from_input:
            found = f"the mask or bias comes from the input '{verbatim.from_input}', so it need not be causal. {needs}"
            raise Refuse(Code.MASK_INPUT, found)
        raise Refuse(Code.NOT_CAUSAL, f"{verbatim.why_not}. {needs}")
    if verbatim and not verbatim.hides_zeros and block.rounds_blind_tokens:
        raise Refuse(Code.MASK_INPUT, "a 0 in the mask does not hide a token, which cannot be verified in float16")
    if verbatim and not verbatim.hides_zeros and settings.reads_padding:
        found = "a 0 in the mask does not hide a token, as --layout and --last-token-logits take it to"
        raise Refuse(Code.MASK_INPUT, found)
    if block.weights:
        _require_weights_output(block, settings)
    return block


def _require_weights_output(block: AttentionBlock, settings: Settings) -> None:
    """Raises Refuse unless the operator's fourth output would be the weights that the model outputs."""
    has_own_cache = block.cache_kind in (None, StateKind.GROWING) and not (block.is_kv_reader or block.has_kv_readers)
    obstacles = {
        "its cache is not the operator's": not has_own_cache or block.latent or block.pads_values,
        "the operator does not keep those of a token that sees no key": block.mask.verbatim and block.mask.bias,
    }
    if not settings.kernel.can(Feature.WEIGHTS_OUTPUT):
        obstacles[settings.kernel.why_not(Feature.WEIGHTS_OUTPUT)] = True
    for obstacle, holds in obstacles.items():
        if holds:
            raise Refuse(Code.WEIGHTS_USED, f"the weights '{block.weights[0].name}' are an output, and {obstacle}")


def is_non_causal(block: AttentionBlock, new: Size) -> bool:
    """True if a token can see later ones. That cannot happen if there is only ever one new token."""
    return not block.mask.is_causal and new != 1


def _fallback_is_better(
    block: AttentionBlock, fallback: AttentionBlock, signature: Signature, settings: Settings
) -> bool:
    """True if the fallback is to be written. It is exact where the block has a guard, but it needs a bias."""
    takes_a_bias = settings.padding == "any" or (block.mask.bias and settings.kernel.can(Feature.ATTENTION_BIAS))
    if not takes_a_bias or (is_non_causal(fallback, signature.new) and not settings.takes_non_causal):
        return False
    if block.mask.single_token or block.mask.opened_by:
        return True
    has_other_states = bool(signature.of_kind(StateKind.RECURRENT, StateKind.TRIMMED, StateKind.STATIC))
    return has_other_states and not fallback.rounds_blind_tokens


def _require_gain(block: AttentionBlock, settings: Settings) -> None:
    """Raises Refuse unless padding the values pays. It adds two copies a step, and saves the export's repeats."""
    sizes = f"keys have head size {block.head_size} and values {block.value_size}"
    if settings.options.pad_values is False:
        raise Refuse(Code.LATENT_ATTENTION, f"{sizes}, and --no-pad-values leaves such layers")
    if settings.options.pad_values is None and block.has_past and block.heads == block.kv_heads:
        found = f"{sizes}, and padding them would slow decoding down. --pad-values does it anyway"
        raise Refuse(Code.LATENT_ATTENTION, found)


def _causal_0(settings: Settings) -> str:
    kernel = settings.kernel
    if kernel.can(Feature.NON_CAUSAL):
        return "That takes causal=0, which is written only for a named release"
    return f"That takes causal=0, and {kernel.why_not(Feature.NON_CAUSAL)}"
