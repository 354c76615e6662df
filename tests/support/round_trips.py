"""Judge a model against its export, whichever fixture that is and whether or not it gives only the last token."""

import functools

import numpy as np

from support import MANIFEST, fixture
from support.decoder import Decoder, open_session
from support.judge import SCENARIOS
from support.recent import IMAGE, RECENT, WITH_IMAGE, Driver, recent

JUDGED = ["single", "chunked", "batch", "left-padded", "right-padded", "gap-in-prompt", "restarted-positions", "image"]


def export(name):
    return recent(name) if name in RECENT else fixture(name)


def play(name, session, scenario):
    """Each step's logits, or None if the model raises."""
    if name in RECENT:
        driver = Driver(session, RECENT[name], IMAGE if scenario in WITH_IMAGE else ())
    else:
        driver = Decoder(session, MANIFEST[name]["head_dim"])
    steps = (SCENARIOS | WITH_IMAGE)[scenario]
    try:
        return driver.play(steps if driver.pasts else steps[:1])
    except Exception:
        return None


@functools.cache
def expected(name):
    session = open_session(export(name))
    return {scenario: found for scenario in JUDGED if (found := play(name, session, scenario))}


def verdicts(name, path, references=None, tolerance=5e-4, quantile=1.0):
    """For each scenario that the reference runs: "ok", "refused" or "WRONG"."""
    session = open_session(path)
    found = {}
    for scenario, want in (references or expected(name)).items():
        got = play(name, session, scenario)
        if got:
            steps = (SCENARIOS | WITH_IMAGE)[scenario]
            errors = np.concatenate([token_errors(*each) for each in zip(steps, want, got, strict=False)])
            found[scenario] = "ok" if np.quantile(errors, quantile) < tolerance else "WRONG"
        else:
            found[scenario] = "refused"
    return found


def token_errors(step, want, got):
    """At the unpadded tokens, or at each row's last one if that is all that the model gives."""
    unpadded = step.mask[:, -step.tokens.shape[1] :] == 1
    if got.shape[1] < want.shape[1]:
        last = unpadded.shape[1] - 1 - unpadded[:, ::-1].argmax(axis=1)
        want, unpadded = want[np.arange(len(want)), last][:, None], unpadded.any(axis=1, keepdims=True)
    return np.nan_to_num(np.abs(got - want)[unpadded].max(axis=1) / np.abs(want[unpadded]).max(), nan=np.inf)
