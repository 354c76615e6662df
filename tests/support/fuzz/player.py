"""Run a model through the steps of a feed."""

import numpy as np
import onnxruntime as ort

from support.fuzz.feeds import Edit
from support.fuzz.model import SLOTS
from support.synthetic import HIDDEN


def open_session(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class Player:
    """One model on one feed. With a capacity, each present is bound to the memory of its past."""

    def __init__(self, session, case, interface, feed, capacity=0):
        self.session = session
        self.interface = interface
        self.capacity = capacity
        self.appends = "new_keys_only" in case.oddities
        random = np.random.default_rng(case.seed)
        batch = len(feed.steps[0].tokens)
        self.carried = {}
        for cache in interface.caches:
            length = SLOTS if "static_cache" in case.oddities else capacity or feed.pasts[cache.layer]
            length = min(length, case.variant.window - 1) if "trimmed_cache" in case.oddities else length
            shape = (batch, case.variant.kv_heads, length, cache.size)
            self.carried[cache.past] = random.normal(0, 1, shape).astype(np.float32)
        types = {each.name: each.type for each in session.get_inputs()}
        for cache in interface.caches:
            if types[interface.names[cache.past]] == "tensor(int8)":
                self.carried[cache.past] = self.carried[cache.past].astype(np.int8)
        if interface.has_state:
            self.carried["state"] = np.zeros((batch, 1, HIDDEN), np.float32)

    def edit(self, edit: Edit):
        self.carried = {
            name: value[edit.rows] if name == "state" else edit.of(value, 2) for name, value in self.carried.items()
        }

    def run(self, step):
        """Every output, by the name that it was built with."""
        names = self.interface.names
        inputs = {"input_ids": step.tokens, "attention_mask": step.mask, "position_ids": step.positions}
        inputs |= step.extras | self.carried
        inputs |= {name: inputs[name][:1] for name in step.one_row if name in inputs}
        dtypes = self.interface.dtypes | dict.fromkeys(self.interface.defaults, np.float32)
        dtypes |= {name: value.dtype for name, value in self.carried.items()}
        fed = {
            names[name]: np.array(value, dtypes[name], order="C") for name, value in inputs.items() if name in dtypes
        }
        shown = [output.name for output in self.session.get_outputs()]
        values = self.run_in_place(shown, fed) if self.capacity else self.session.run(shown, fed)
        built = {name: original for original, name in names.items()}
        outputs = {built[name]: value for name, value in zip(shown, values, strict=True)}
        self.carry(outputs)
        return outputs

    def run_in_place(self, shown, fed):
        names = self.interface.names
        pasts = {names[cache.present]: names[cache.past] for cache in self.interface.caches}
        binding = self.session.io_binding()
        values = {name: ort.OrtValue.ortvalue_from_numpy(value) for name, value in fed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in shown:
            if name in pasts:
                binding.bind_ortvalue_output(name, values[pasts[name]])
            else:
                binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        return [value.numpy().copy() for value in binding.get_outputs()]

    def carry(self, outputs):
        for cache in self.interface.caches:
            present = outputs[cache.present]
            if self.appends:
                present = np.concatenate([self.carried[cache.past], present], axis=2)
            self.carried[cache.past] = present
        if self.interface.has_state:
            self.carried["state"] = outputs["next_state"]
