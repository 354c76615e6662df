"""Attention in a model whose input is no batch of tokens, as that of an encoder of sound or images is not."""

from __future__ import annotations

import numpy as np

from gqa_fuser.graph.index import Node
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.lift.before_softmax import follow_logits, read_score_function
from gqa_fuser.lift.context import Context
from gqa_fuser.lift.padding_probes import HIDDEN
from gqa_fuser.probe.audited import LANDMARKS
from gqa_fuser.probe.step import TooLarge


def refuse_encoder(context: Context, softmax: Node) -> None:
    """Raises if the layer is shown to let a token see later ones."""
    sees_later = False
    with attempt(f"the bias of '{softmax.label}', in a model without tokens"):
        sees_later = _first_query_sees_second_key(context, softmax)
    if sees_later:
        raise Refuse(Code.NOT_CAUSAL, "no mask hides later tokens from earlier ones")


def _first_query_sees_second_key(context: Context, softmax: Node) -> bool:
    logits = follow_logits(context, softmax)
    function = read_score_function(context, logits)
    if 1 in (context.facts[logits.biased].shape or ())[-2:] and context.signature.states:
        return False  # one new token, which may see all that came before it
    if not function.biasing:
        return True
    probe = context.probe(LANDMARKS, [logits.biased], [function.unbiased])
    step = context.step(1, 2, 0)
    try:
        zeros = np.zeros(step.shape(context.dims(function.unbiased)), np.float32)
        (bias,) = probe.run(step, {function.unbiased: zeros})
    except TooLarge as error:
        raise Refuse(Code.NO_MATCH, "it is too large to compute") from error
    return bias.ndim > 1 and not context.signature.states and bool((bias[..., :1, 1:2] > HIDDEN).any())
