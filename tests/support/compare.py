"""Run a rewritten model in some runtime, and its original on the installed CPU provider."""

import re

import numpy as np

from support.decoder import Decoder, Step, open_session, script
from support.judge import unpadded_logits

# Few sizes, since a software adapter compiles shaders for each, and under 32 new tokens, where it is right.
# Every generation outgrows the fixtures' window of 8.
_ONES = np.ones((2, 12), np.int64)
_LEFT = np.array([[1] * 12, [0] * 5 + [1] * 7])
SCENARIOS = {
    "single": script(_ONES[:1], [1, 1]),
    "chunked": script(_ONES[:1], [12]),
    "batch": script(_ONES, [1]),
    "batch-chunked": script(_ONES, [12]),
    "right-padded-prompt": script(_LEFT[:, ::-1], []),
    "right-padded": script(_LEFT[:, ::-1], [1, 1]),
    "left-padded": script(_LEFT, [1, 1]),
    "gap-in-prompt": script(np.array([[1] * 12, [1] * 3 + [0] * 4 + [1] * 5]), [1]),
    "restarted-positions": [Step(s.tokens, s.mask, s.positions % 7) for s in script(_ONES[:1], [1])],
}


def logits(session, steps):
    """Those of every unpadded token, one row each."""
    model = Decoder(session, head_dim=16)  # the model builder leaves it open
    return unpadded_logits(model, steps if model.pasts else steps[:1])


def outcome(original, session, steps, tolerance=5e-4):
    """ "ok", "WRONG", the code of the guard that raised, or any other error's text."""
    want = logits(open_session(original), steps)
    try:
        got = logits(session, steps)
    except Exception as error:
        guard = re.search(r"gqa-fuser guard \[(\w+)\]", str(error))
        if "batch_size must be 1 when sequence_length > 1" in str(error):
            return "batch_chunk"
        return guard[1] if guard else str(error)
    return "ok" if np.abs(got - want).max() < tolerance * np.abs(want).max() else "WRONG"


def outcomes(original, session, names=SCENARIOS, **options):
    return {name: outcome(original, session, SCENARIOS[name], **options) for name in names}
