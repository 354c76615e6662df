"""The one way to say no: raise `Refuse`, with a reason.

A caller that can do without the answer wraps the question in `attempt`, which traces the reason and goes on. Any other
`Refuse` becomes the refusal of the layer that is being read.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto

from gqa_fuser.report import Refusal

_logger = logging.getLogger(__name__)


class Code(StrEnum):
    """Why a layer is left alone. The values, except `no_match`, are part of the public interface."""

    NOT_CAUSAL = auto()
    MASK_INPUT = auto()
    CROSS_ATTENTION = auto()
    LATENT_ATTENTION = auto()
    HEAD_SIZE = auto()
    HEAD_MAPPING = auto()
    SHARED_KV = auto()
    CACHE_UPDATE = auto()
    WEIGHTS_USED = auto()
    SCORE_FUNCTION = auto()
    LAYOUT = auto()
    OPERATOR_FORM = auto()
    PADDING_LEAK = auto()
    IN_LOOP = auto()
    PRECISION = auto()
    OLD_OPSET = auto()
    TARGET_FEATURE = auto()
    CACHE_PARTNER = auto()
    NO_TOKENS = auto()
    PRODUCT_FORM = auto()
    PROBE_FAILED = auto()
    NO_MATCH = auto()  # An optional pattern does not apply. The caller of `attempt` goes on without it.


# Refusals that can be a symptom of something else, such as a wrong guess at the axis order or at an input's role.
VAGUE_CODES = (Code.LAYOUT, Code.PROBE_FAILED, Code.NO_MATCH)


ADVICE = {
    Code.NOT_CAUSAL: "Leave the layer to another optimizer.",
    Code.MASK_INPUT: "Export with a 2-D attention_mask in which 0 is padding, so that the graph builds the rest.",
    Code.CROSS_ATTENTION: "Nothing to do: only self-attention can become GroupQueryAttention.",
    Code.LATENT_ATTENTION: "Export with a latent cache, or with values as wide as the keys.",
    Code.HEAD_SIZE: "The kernels need a head size that is a multiple of 8. Pad the heads before exporting.",
    Code.HEAD_MAPPING: "Reorder the query heads before exporting, so that neighbouring heads share a KV head.",
    Code.SHARED_KV: "Export with a cache of its own for each layer.",
    Code.CACHE_UPDATE: "Export with a cache that holds the keys after rotary, as attention reads them.",
    Code.WEIGHTS_USED: "Export without that use of the scores or weights, as output_attentions=False does.",
    Code.SCORE_FUNCTION: "Only a scale, a softcap, additive masks and sinks fit the operator. Export without the rest.",
    Code.LAYOUT: "Export with dynamic batch and sequence axes. If the model has them, report it as a fault.",
    Code.NO_TOKENS: "Export the decoder alone, with token ids or embeddings as an input. Leave an encoder as it is.",
    Code.PRODUCT_FORM: "Export with both products of attention written as MatMul, with one matrix for each head.",
    Code.PROBE_FAILED: (
        "Check that the export runs in the installed onnxruntime on a few tokens, in little memory. "
        "If its sizes are fixed, export with dynamic batch and sequence axes."
    ),
    Code.OPERATOR_FORM: "Fuse the export from before it was optimized.",
    Code.PADDING_LEAK: "Export so that whatever mixes tokens applies attention_mask, or export without that input.",
    Code.IN_LOOP: "Export one decoding step, without the generation loop.",
    Code.PRECISION: "Convert the model to float32, float16 or bfloat16.",
    Code.OLD_OPSET: "Export with opset 14 or later, or convert the model with onnx.version_converter.",
    Code.TARGET_FEATURE: "`gqa-fuser targets` lists what each target can do.",
    Code.CACHE_PARTNER: "Fuse the graphs together, as one folder, or in a form that keeps the cache's layout.",
}


class Refuse(Exception):
    """Something could not be proven. `found` says what, as a clause."""

    def __init__(self, code: Code, found: str) -> None:
        super().__init__(found)
        self.code = code
        self.found = found

    def at(self, node: str) -> Refusal:
        """The refusal as a report gives it, for the layer at this node. The internal code is never shown."""
        code = Code.LAYOUT if self.code is Code.NO_MATCH else self.code
        return Refusal(code.value, node, self.found, ADVICE[code])


class Attempt:
    """How an `attempt` ended."""

    refused: Refuse | None = None

    @property
    def reason(self) -> str:
        return self.refused.found if self.refused else ""


@contextmanager
def attempt(what: str) -> Iterator[Attempt]:
    """Go on after the block if it is refused. `what` completes "tried ..." in the trace."""
    outcome = Attempt()
    try:
        yield outcome
    except Refuse as refuse:
        _logger.debug("tried %s: no, %s", what, refuse.found)
        outcome.refused = refuse
    else:
        _logger.debug("tried %s: yes", what)
