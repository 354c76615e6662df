"""What GroupQueryAttention does with a count of the mask, in standard operators.

The model builder's nodes read only each row's sum. A row's cached tokens are then its first slots, wherever the mask
has its ones, and the new tokens follow them. Standard attention appends to the end, so it is given a mask for those
slots, and its presents are compacted again.
"""

from __future__ import annotations

import functools

from onnx import TensorProto

from gqa_fuser.analysis.shapes import ENDLESS
from gqa_fuser.decompositions.existing_gqa import ExistingGqa
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.emit.reordering import counter, flattened, slot_rows, stable_order
from gqa_fuser.graph.fusion import Shim
from gqa_fuser.graph.index import Tensor
from gqa_fuser.runtime.gqa import Gqa


class Counting:
    """Builds the mask of slots and the compact presents for the layers of one scope. `layer` is the first of them."""

    def __init__(self, inputs: StepInputs, layer: ExistingGqa) -> None:
        self._inputs = inputs
        self._b = inputs.b
        gqa = Gqa.read(layer.node)
        self._lengths = gqa.seqlens_k if layer.record is None else None  # another tool's may add up other values than 1
        # With that input, zeros at a row's end are padding after a past too.
        self._is_padded = gqa.query_seqlens is not None and layer.record is None
        self.shims: list[Shim] = []
        self.appended: dict[Tensor, str] = {}  # each present, before it is compacted

    @functools.cached_property
    def _ones_bt(self) -> str:
        """A 1 for each slot that holds a token, once the new ones are appended.

        A row that ends in a 0 after a past is a shorter request, and all its new tokens count.
        """
        inputs = self._inputs
        b = self._b
        new = inputs.size(inputs.signature.new)
        past = b.op("Sub", inputs.width, new)
        valid_bs = b.op("Slice", inputs.ones_bt, past, [ENDLESS], [1])
        if not self._is_padded:
            ends_early_b1 = b.op("Sub", 1, b.slice(inputs.ones_bt, -1, ENDLESS))
            is_ragged_b1 = b.op("Mul", ends_early_b1, inputs.ones(b.op("Greater", past, 0)))
            valid_bs = b.op("Where", b.op("Equal", is_ragged_b1, 1), 1, valid_bs)
        counts_b = b.op("Add", b.cast(self._lengths, TensorProto.INT64), 1) if self._lengths else inputs.counts_b
        cached_b1 = b.op("Sub", b.op("Reshape", counts_b, [-1, 1]), b.along("ReduceSum", valid_bs, [1], keepdims=1))
        return b.concat([inputs.ones(b.op("Less", counter(b, past), cached_b1)), valid_bs], axis=1)

    @functools.cached_property
    def mask(self) -> str:
        """The mask of slots, which the standard nodes read in place of the model's mask."""
        given = self._inputs.signature.mask
        assert given
        name = self._b.name("mask_of_slots")
        self._b.node("Cast", [self._ones_bt], [name], to=self._inputs.facts[given].dtype)
        self.shims.append(Shim(self._inputs.scope.branch, given.name, name, keeps_result=False))
        return name

    def write_present(self, appended: str, present: Tensor, heads: int) -> None:
        inputs = self._inputs
        b = self._b
        order_bt = stable_order(b, self._ones_bt, counter(b, inputs.width))
        b.node("Gather", [flattened(b, appended), slot_rows(inputs, order_bt, heads, inputs.width)], [present.name])
        self.appended[present] = appended
        self.shims.append(Shim(inputs.scope.branch, appended, present.name, keeps_result=True))
