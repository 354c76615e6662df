"""A caller's own loop over a model with the usual names, whose cache a test can edit between steps."""

import numpy as np
import onnxruntime as ort

from support.decoder import DTYPES, open_session

LEFT = [[1] * 8, [0] * 3 + [1] * 5]
HEAD_SIZE = 16


class Loop:
    def __init__(self, model):
        self.session = open_session(model.SerializeToString() if hasattr(model, "graph") else model)
        self.pasts = [each for each in self.session.get_inputs() if each.name.startswith("past_key_values")]
        self.cache = None

    def start(self, batch, length):
        """With a cache of random values."""
        random = np.random.default_rng(0)
        self.cache = {}
        for past in self.pasts:
            slots = past.shape[2] if isinstance(past.shape[2], int) else length
            size = past.shape[3] if isinstance(past.shape[3], int) else HEAD_SIZE
            values = random.normal(0, 1, (batch, past.shape[1], slots, size))
            self.cache[past.name] = values.astype(DTYPES[past.type])
        return self

    def edit(self, change):
        self.cache = {name: np.ascontiguousarray(change(value)) for name, value in self.cache.items()}

    def feeds(self, mask, new, given):
        mask = np.array(mask)
        if self.cache is None:
            self.start(len(mask), mask.shape[1] - new)
        positions = np.maximum((mask != 0).cumsum(axis=1) - 1, 0)[:, -new:]
        usual = {"input_ids": 3 + (positions * 37) % 61, "attention_mask": mask, "position_ids": positions}
        values = usual | {"use_cache_branch": [True]} | self.cache | given
        return {each.name: np.array(values[each.name], DTYPES[each.type]) for each in self.session.get_inputs()}

    def step(self, mask, new, **given):
        """The logits of every new token."""
        presents = [past.name.replace("past_key_values", "present") for past in self.pasts]
        logits, *cache = self.session.run(["logits", *presents], self.feeds(mask, new, given))
        self.cache = {past.name: value for past, value in zip(self.pasts, cache, strict=True)}
        return logits.astype(np.float32)

    def step_in_place(self, mask, new, **given):
        """With each present bound to the buffer of its past."""
        values = {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in self.feeds(mask, new, given).items()}
        binding = self.session.io_binding()
        binding.bind_output("logits")
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
            if name in self.cache:
                binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        self.session.run_with_iobinding(binding)
        self.cache = {name: values[name].numpy().copy() for name in self.cache}
        return binding.get_outputs()[0].numpy().astype(np.float32)


def assert_same(found, expected, tolerance=5e-4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()
