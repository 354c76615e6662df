"""Whether float16 has room for each tensor of the exact model, judged by samples and by the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import attempt
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Options
from gqa_fuser.quantization.half_bounds import Bounds, Reach
from gqa_fuser.quantization.samples import Samples
from gqa_fuser.runtime.attention_ops import is_attention_op
from gqa_fuser.verification.staged_session import TensorKey, key_of

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal)  # below it, each halving loses a bit
MARGIN = 4  # other input than the samples may give a tensor values that are this many times as large
MASK_VALUE = -1e8  # a value at or below this hides a score or a token, and its size means nothing


@dataclass(frozen=True)
class _Seen:
    """The largest finite magnitudes that a tensor had in the samples."""

    peak: float
    unmasked: Array  # without a mask's values. For an operand of attention it has one for each channel
    root_mean_square: float  # of a row. It is 0 unless a norm reads the tensor

    @staticmethod
    def of(tensor: Tensor, values: Array) -> _Seen:
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        axis = 0 if any(map(is_attention_op, tensor.consumers)) else None
        unmasked = np.maximum(rows.max(axis), -rows.min(axis))
        peak = float(unmasked.max())
        if not peak < -MASK_VALUE:
            peak = float(np.abs(rows).max(initial=0, where=np.isfinite(rows)))
            unmasked = np.abs(rows).max(axis, initial=0, where=np.isfinite(rows) & (rows > MASK_VALUE))
        is_normed = any(node.op.endswith("Normalization") for node in tensor.consumers)
        squares = np.einsum("rc,rc->r", rows, rows, dtype=np.float64).max() if is_normed else 0
        return _Seen(peak, np.asarray(unmasked, np.float64), math.sqrt(squares / rows.shape[1]))

    def __or__(self, other: _Seen) -> _Seen:
        are_alike = self.unmasked.shape == other.unmasked.shape
        unmasked = (self.unmasked, other.unmasked) if are_alike else (self.unmasked.max(), other.unmasked.max())
        largest = max(self.root_mean_square, other.root_mean_square)
        return _Seen(max(self.peak, other.peak), np.asarray(np.maximum(*unmasked)), largest)


@dataclass(frozen=True)
class Room:
    """The magnitudes that a tensor has to be able to hold."""

    found: float  # the largest value in the samples, or that one neuron can give it
    needed: float  # the same, with a margin over the samples
    is_proven: bool = True  # False if no real sample reached the tensor, and its bound is above float16's range

    @staticmethod
    def of(sampled: float, reach: float, is_proven: bool = True) -> Room:
        """`reach` is what one neuron can do at most, so it needs no margin."""
        return Room(max(sampled, reach if reach > LARGEST else 0), max(MARGIN * sampled, reach), is_proven)

    @property
    def is_too_large(self) -> bool:
        return self.needed > LARGEST

    @property
    def is_too_small(self) -> bool:
        return 0 < self.found < SMALLEST

    @property
    def is_outside(self) -> bool:
        return self.is_too_large or self.is_too_small


class Ranges:
    """Takes tensors of the exact model, or of an edited copy. A tensor that only the copy has needs no room."""

    def __init__(self, exact: Facts, samples: Samples, options: Options) -> None:
        self._facts = exact
        tensors = (tensor for scope in exact.index.main.walk() for tensor in scope.tensors.values())
        self._tensors = {key_of(tensor): tensor for tensor in tensors if exact[tensor].dtype == TensorProto.FLOAT}
        self._seen: dict[TensorKey, _Seen] = {}
        self._reach = Reach(exact)
        self.why_unmeasured: str | None = "--no-verify and --no-calibrate keep the model from being run"
        if options.verify or options.calibrate:
            with attempt("to measure the activations") as outcome:
                samples.observe(filter(self._is_activation, self._tensors.values()), self._see)
            self.why_unmeasured = f"the model does not run here ({outcome.reason})" if outcome.refused else None
        # Random token ids still select real embeddings. Noise in place of an image or an encoder's states shows little.
        own = {state.input for state in exact.signature.states if state.kind is not StateKind.CROSS}
        takes_floats = any(
            exact.is_data(each) and exact[each].dtype in FLOATS for each in {*exact.index.main.inputs} - own
        )
        self.is_noise = takes_floats and not self.why_unmeasured and samples.is_noise

    def _is_activation(self, tensor: Tensor) -> bool:
        """False for what is computed from weights alone, which may be as large as they are."""
        shape = self._facts[tensor].shape
        is_fixed = shape is not None and all(isinstance(size, int) for size in shape)
        return bool(self._facts.reads(tensor)) or not is_fixed

    def _see(self, tensor: Tensor, values: Array) -> None:
        if values.size:  # an expert that no token chose shows nothing
            key, own = key_of(tensor), _Seen.of(tensor, values)
            self._seen[key] = self._seen[key] | own if key in self._seen else own

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self._facts)

    def knows(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._tensors

    def is_measured(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._seen

    def room(self, tensor: Tensor, with_masks: bool = True) -> Room:
        key = key_of(tensor)
        own, seen = self._tensors.get(key), self._seen.get(key)
        if own is None or not self._is_activation(own):
            return Room(0, 0)
        sampled = 0 if seen is None else seen.peak if with_masks else float(seen.unmasked.max())
        reach = self._reach[own].peak
        reach = reach if with_masks or reach < -MASK_VALUE else 0
        is_proven = not self._needs_proof(own) or self._bounds[own].peak <= LARGEST
        return Room.of(sampled, reach, is_proven)

    def _needs_proof(self, own: Tensor) -> bool:
        return self._facts.is_data(own) and (self.is_noise or not self.is_measured(own))

    def root_mean_square(self, tensor: Tensor) -> Room:
        """That of the rows of a norm's input. It is proven only if float16 holds its square."""
        key = key_of(tensor)
        own, seen = self._tensors.get(key), self._seen.get(key)
        is_proven = own is None or not self._needs_proof(own) or np.mean(self._bounds[own].peaks ** 2) <= LARGEST
        return Room.of(seen.root_mean_square if seen else 0, 0, bool(is_proven))

    def sampled_channels(self, tensor: Tensor | None) -> Array:
        """The largest magnitude of each channel of an operand of attention. It is 0 if no sample reached it."""
        seen = self._seen.get(key_of(tensor)) if tensor else None
        return seen.unmasked if seen else np.zeros(())

    def reach_of_channels(self, tensor: Tensor | None) -> Array:
        return self._reach[self._tensors.get(key_of(tensor)) if tensor else None].peaks
