"""For the benchmarks: single forward passes of SmolLM2, with each present bound to its past as genai does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime as ort

_HEAD_SIZE = 64  # the builder leaves that axis open


def one_step(session: ort.InferenceSession, lengths: Sequence[int], past: int = 0) -> Callable[[], None]:
    """Rows of so many new tokens after `past`, padded on the right."""
    random = np.random.default_rng(0)
    rows, total = len(lengths), past + max(lengths)
    given = {
        "input_ids": random.integers(1000, 20000, (rows, max(lengths))),
        "attention_mask": (np.arange(total) < past + np.array(lengths)[:, None]).astype(np.int64),
        "position_ids": np.tile(np.arange(past, total), (rows, 1)),
    }
    binding = session.io_binding()
    binding.bind_output("logits")
    for each in session.get_inputs():
        if each.name in given:
            binding.bind_ortvalue_input(each.name, ort.OrtValue.ortvalue_from_numpy(given[each.name]))
        else:
            cache = ort.OrtValue.ortvalue_from_shape_and_type([rows, each.shape[1], total, _HEAD_SIZE], np.float32)
            cache.update_inplace(random.standard_normal(cache.shape(), np.float32))
            binding.bind_ortvalue_input(each.name, cache)
            binding.bind_ortvalue_output(each.name.replace("past_key_values", "present"), cache)
    return lambda: session.run_with_iobinding(binding)
