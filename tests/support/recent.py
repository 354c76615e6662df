"""Drive the exports of fixtures/recent, whose states and masks take more than a plain decoder's."""

import functools
import json

import numpy as np
import onnxruntime as ort

from support import FIXTURES
from support.decoder import DTYPES, Decoder, open_session, script
from support.judge import LEFT, SCENARIOS, unpadded_logits

RECENT = json.loads((FIXTURES / "recent/manifest.json").read_text())
IMAGE = range(5, 11)  # the columns that an image fills


def recent(name):
    return FIXTURES / "recent" / name / "model.onnx"


class Driver(Decoder):
    """With `image`, those tokens see each other, if the model has an input that can say so."""

    def __init__(self, session, entry, image=()):
        self.session, self.entry, self.image = session, entry, image
        self.inputs = {each.name: each for each in session.get_inputs()}
        self.states = entry.get("states", {})
        self.pasts = [each for each in self.inputs.values() if each.name.endswith(("key", "keys", "value", "values"))]
        self.logits, *outputs = (each.name for each in session.get_outputs())
        self.presents = [name for name in outputs if name.endswith(("key", "keys", "value", "values"))]

    def reset(self, batch, capacity=0):
        self.seen, self.capacity = 0, capacity
        slots = self.entry.get("static_cache", capacity)
        shapes = {each.name: [batch, int(each.shape[1]), slots, int(each.shape[3])] for each in self.pasts}
        shapes |= {name: [batch if d == "batch" else d for d in each["shape"]] for name, each in self.states.items()}
        self.cache = {name: np.zeros(shape, DTYPES[self.inputs[name].type]) for name, shape in shapes.items()}

    def feeds(self, step):
        (batch, new), total = step.tokens.shape, step.mask.shape[1]
        image = np.isin(np.arange(total), self.image) & (step.mask == 1)
        values = {
            "input_ids": step.tokens,
            "inputs_embeds": np.random.default_rng(0).normal(0, 0.3, (128, 64))[step.tokens],
            "attention_mask": self.mask_for(step, image),
            "position_ids": step.positions,
            "token_type_ids": np.take(self.entry.get("token_types", [0, 1]), image),
            "cache_position": np.arange(total - new, total),
            "write_indices": np.full(batch, total - new),
        } | self.cache
        return {name: np.asarray(values[name], DTYPES[each.type], order="C") for name, each in self.inputs.items()}

    def mask_for(self, step, image):
        slot = self.inputs["attention_mask"]
        new, total = step.tokens.shape[1], step.mask.shape[1]
        spare = (0, self.entry.get("static_cache", total) - total)
        if len(slot.shape) == 2:
            return np.pad(step.mask, [(0, 0), spare])
        visible = (np.arange(total) <= np.arange(total - new, total)[:, None]) | (
            image[:, -new:, None] & image[:, None]
        )
        visible = np.pad(visible & (step.mask[:, None] == 1), [(0, 0), (0, 0), spare])[:, None]
        return visible if "bool" in slot.type else np.where(visible, 0, np.finfo(np.float32).min)

    def run(self, step):
        new = step.tokens.shape[1]
        if new > 1 and self.entry.get("one_token"):
            return np.concatenate([self.run(one_token(step, place)) for place in range(new)], axis=1)
        values = {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in self.feeds(step).items()}
        carried = dict(zip(self.presents, (past.name for past in self.pasts), strict=False))
        shared = dict(carried) if self.capacity else {}
        carried |= {each["output"]: name for name, each in self.states.items()}
        fresh = [self.logits, *(name for name in carried if name not in shared)]
        binding = self.session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in fresh:
            binding.bind_output(name)
        for present, past in shared.items():
            binding.bind_ortvalue_output(present, values[past])
        self.session.run_with_iobinding(binding)
        logits, *states = (value.numpy().copy() for value in binding.get_outputs()[: len(fresh)])
        self.cache |= {carried[name]: state for name, state in zip(fresh[1:], states, strict=True)}
        self.seen += new
        return logits


def one_token(step, place):
    end = step.mask.shape[1] - step.tokens.shape[1] + place + 1
    return type(step)(step.tokens[:, place : place + 1], step.mask[:, :end], step.positions[:, place : place + 1])


WITH_IMAGE = {"image": script(np.ones((1, 12), np.int64), [1] * 6), "image-left-padded": script(LEFT[:2], [1] * 6)}


def _logits(session, name, scenario, capacity=0):
    driver = Driver(session, RECENT[name], IMAGE if scenario in WITH_IMAGE else ())
    steps = (SCENARIOS | WITH_IMAGE)[scenario]
    return unpadded_logits(driver, steps if driver.pasts else steps[:1], capacity)


@functools.cache
def expected(name, scenario):
    """None if the export does not run it."""
    try:
        return _logits(open_session(recent(name)), name, scenario)
    except Exception:
        return None


def verdicts(name, session, scenarios=(*SCENARIOS, *WITH_IMAGE)):
    """As the judge's, for a session of a model that was made from the export `name`."""
    found = {}
    for scenario in scenarios:
        want = expected(name, scenario)
        if want is None:
            continue
        try:
            got = _logits(session, name, scenario, capacity=64 * (scenario == "shared-buffer"))
        except Exception:
            found[scenario] = "refused"
            continue
        found[scenario] = "ok" if np.abs(got - want).max() < 5e-4 * np.abs(want).max() else "WRONG"
    return found
