"""Play one generation through a model in any runtime, whatever its caller and its cache."""

import atexit
import functools
import os
from pathlib import Path

import numpy as np

from support import MANIFEST, require
from support.decoder import Decoder, Step, script
from support.recent import RECENT, Driver, one_token
from support.remote_session import Runtime

PROMPT = 12  # tokens, which is more than the fixtures' window


def installed_releases(variable):
    """The releases in the folder that an environment variable names, oldest first."""
    require(os.environ.get(variable), f"releases of onnxruntime in {variable}")
    return sorted(path.name for path in Path(os.environ[variable]).iterdir())


def cpu_package(release):
    """The folder of an older CPU release, such as 1.23. Any patch of it will do."""
    found = [each for each in installed_releases("GQA_FUSER_OLD_ORT") if f"{each}.".startswith(f"{release}.")]
    require(found, f"onnxruntime {release} in GQA_FUSER_OLD_ORT")
    return Path(os.environ["GQA_FUSER_OLD_ORT"], found[-1])


@functools.cache
def cpu_runtime(release=None):
    """None is the installed release. Each lives as long as the tests do."""
    runtime = Runtime(PYTHONPATH=cpu_package(release)) if release else Runtime()
    atexit.register(runtime.__exit__, None, None, None)
    return runtime


def last_logits(name, session, batch=1, capacity=0, fixed_mask=False):
    """Those of a prompt and of two more steps, [steps, batch, vocabulary]. `name` is the fixture that the model is of.

    With a capacity, past and present share a buffer, which takes a remote session. With a fixed mask the last step is
    run twice, so that a provider can record and replay it.
    """
    driver = Driver(session, RECENT[name]) if name in RECENT else Decoder(session, MANIFEST[name]["head_dim"])
    driver.reset(batch, capacity)
    caches = dict(zip(driver.presents, (past.name for past in driver.pasts), strict=False))
    carried = caches | {each["output"]: state for state, each in RECENT.get(name, {}).get("states", {}).items()}
    steps = script(np.ones((batch, PROMPT), np.int64), [1, 1] if caches else [])
    if RECENT.get(name, {}).get("one_token"):
        steps = [one_token(steps[0], place) for place in range(3)]
    logits = []
    for step in steps:
        spare = capacity - step.mask.shape[1] if fixed_mask else 0
        feeds = driver.feeds(Step(step.tokens, np.pad(step.mask, [(0, 0), (0, spare)]), step.positions))
        outputs = _outputs(session, feeds, caches if capacity else {}, 2 if fixed_mask and step is steps[-1] else 1)
        driver.cache |= {state: outputs[output] for output, state in carried.items()}
        driver.seen += step.tokens.shape[1]
        logits.append(outputs[driver.logits][:, -1].astype(np.float32))
    return np.stack(logits)


def _outputs(session, feeds, shared, times):
    if hasattr(session, "run_bound"):
        return session.run_bound(feeds, shared, times)
    assert not shared
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))
