"""Nodes that make the model raise on inputs that it would get wrong.

ONNX has no assertion, so a guard counts the faults and fails twice over unless there are none. onnxruntime's error
quotes the failing node's name, which is the message.

A Reshape to a size that is too large fails on every provider, because shapes are checked on the host. But it fails by
a C++ exception, after which onnxruntime-web has lost the name and hangs on the session's next run. So a Gather past
the end of a table comes first: it fails cleanly on the CPU, where the browser runs it, and GPUs let it through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from gqa_fuser.facts.shapes import ENDLESS
from gqa_fuser.ort.marks import guard_name
from gqa_fuser.passes.attention.block import HIDDEN
from gqa_fuser.passes.attention.lower.plan import Plan
from gqa_fuser.passes.attention.restrictions import guarded
from gqa_fuser.passes.inputs import Inputs


class Guards:
    def __init__(self, inputs: Inputs, first: Plan) -> None:
        self._inputs, self._b = inputs, inputs.b
        self._past = first.block.caches[0].past  # all pasts are as long, so one stands for the others
        self._made: dict[tuple[str, str], str] = {}
        self._zeros: dict[str, str] = {}  # by a checked tensor, the output of its Gather

    def apply(self, tensor: str, plan: Plan, bias: str = "", only: str = "") -> str:
        """`tensor`, after the plan's guards (or `only` that one)."""
        faults: dict[str, Callable[[], str]] = {
            "one_token": lambda: self._b.op("Sub", self._inputs.size(self._inputs.signature.new), 1),
            "binary_mask": self._not_binary,
            "mask_width": lambda: self._wrong_width,
            "right_padding": lambda: self._not_right_padded,
            "window_gap": lambda: self._gap_in_window(plan),
            "positions": lambda: self._other_positions(plan),
            "max_positions": lambda: self._past_table(plan),
            "causal_bias": lambda: self._not_causal(plan, bias),
        }
        for code, message in guarded(plan).items() if plan.form.guard else ():
            if only in ("", code):
                key = (tensor, count := faults[code]())
                if key not in self._made:
                    self._made[key] = self._guard(tensor, count, guard_name(code, message))
                tensor = self._made[key]
        return tensor

    def _guard(self, tensor: str, count: str, name: str) -> str:
        b = self._b
        zero, checked = b.name("no_faults"), b.name("checked")
        # Waiting for the guard before this one makes the first fault the one that is reported.
        index = b.op("Add", count, self._zeros[tensor]) if tensor in self._zeros else count
        b.node("Gather", [[0], index], [zero], name=f"{name}.")
        self._zeros[checked] = zero
        shape = b.op("Add", b.op("Shape", tensor), b.op("Add", count, zero))
        b.node("Reshape", [tensor, shape], [checked], name=name)
        return checked

    def _count(self, condition: str) -> str:
        return self._b.op("ReduceSum", self._inputs.ones(condition), keepdims=0)

    def _differ(self, a: str, b: str) -> str:
        return self._b.op("Not", self._b.op("Equal", a, b))

    def _not_binary(self) -> str:
        mask = self._b.op("Cast", self._inputs.signature.mask, to=TensorProto.FLOAT)
        return self._count(self._differ(mask, self._b.op("Cast", self._inputs.ones_bt, to=TensorProto.FLOAT)))

    @functools.cached_property
    def _wrong_width(self) -> str:
        """The cache either grows to the mask's width, or is a buffer with room for it."""
        b, inputs = self._b, self._inputs
        width, new = inputs.axis(inputs.signature.mask, 1), inputs.size(inputs.signature.new)
        if self._past is None:
            return self._count(self._differ(width, new))
        length = inputs.axis(self._past.tensor, inputs.signature.pasts[self._past.tensor])
        # In a buffer, a mask that ends in zeros in every row is one of fixed width, filled from the left.
        filled = b.op("Greater", b.op("ReduceSum", b.slice(inputs.ones_bt, -1, ENDLESS), keepdims=0), 0)
        buffer = b.op("And", b.op("Not", b.op("Less", length, width)), b.op("Or", filled, b.op("Equal", width, new)))
        fits = b.op("Or", b.op("Equal", b.op("Add", length, new), width), buffer)
        return self._count(b.op("Or", b.op("Not", fits), b.op("Less", width, new)))

    @functools.cached_property
    def _gaps_b(self) -> str:
        """How many times padding is followed by a token."""
        b, ones = self._b, self._inputs.ones_bt
        before = b.op("Concat", b.slice(ones, 0, 1), b.slice(ones, 0, -1), axis=1)
        return self._inputs.row_sums(self._inputs.ones(b.op("Greater", ones, before)))

    @functools.cached_property
    def _not_right_padded(self) -> str:
        """A prompt is tokens, then padding. Later steps add only tokens, which leaves at most one gap."""
        b, inputs = self._b, self._inputs
        later = inputs.ones(b.op("Greater", inputs.size(inputs.past_size), 0))
        starts_padded = self._count(b.op("Equal", b.slice(inputs.ones_bt, 0, 1), 0))
        adds_padding = b.op("Mul", later, self._count(b.op("Equal", inputs.newest(inputs.ones_bt), 0)))
        return b.op("Add", b.op("Add", starts_padded, adds_padding), self._count(b.op("Greater", self._gaps_b, later)))

    def _gap_in_window(self, plan: Plan) -> str:
        """The original counts padding as part of the window, and the kernel does not."""
        beyond = self._b.op("Greater", self._inputs.size(self._inputs.total), plan.block.mask.window)
        return self._count(self._b.op("And", self._b.op("Greater", self._gaps_b, 0), beyond))

    def _other_positions(self, plan: Plan) -> str:
        rotary, padded = plan.block.rotary, plan.block.mask.padded
        assert rotary and rotary.positions
        kernel = self._inputs.positions_bs("tokens" if plan.compacts else "slots", padded)
        return self._count(self._differ(self._inputs.positions_bs(rotary.positions, padded), kernel))

    def _past_table(self, plan: Plan) -> str:
        b, rotary, rows = self._b, plan.block.rotary, plan.form.max_positions
        assert rotary and rotary.positions and rows
        if plan.form.do_rotary:
            return self._count(b.op("Greater", self._inputs.size(self._inputs.total), rows))
        positions = self._inputs.positions_bs(rotary.positions, plan.block.mask.padded)
        return self._count(b.op("Or", b.op("Less", positions, 0), b.op("Greater", positions, rows - 1)))

    def _not_causal(self, plan: Plan, bias_bhst: str) -> str:
        """The kernel hides later tokens whatever the bias says, so the bias must say the same.

        It must hide padding too, since earlier layers no longer give padded tokens their old values.
        """
        b, inputs = self._b, self._inputs
        bias, nothing = b.op("Cast", bias_bhst, to=TensorProto.FLOAT), b.number(-np.inf, TensorProto.FLOAT)
        later = b.op("Less", inputs.distance_st, 0)
        if plan.block.mask.padded:
            later = b.op("Or", later, b.along("Unsqueeze", b.op("Not", inputs.unpadded_bt), [1, 2]))
        best, best_later = (
            b.along("ReduceMax", b.op("Where", later, *choices), [3], keepdims=0)
            for choices in ((nothing, bias), (bias, nothing))
        )
        margin = b.op("Add", best, b.number(0.9 * HIDDEN, TensorProto.FLOAT))
        blind = b.op(
            "Less", best, b.number(-6e4 if plan.block.dtype == TensorProto.FLOAT16 else -1e30, TensorProto.FLOAT)
        )
        faulty = b.op("Or", b.op("Greater", best_later, margin), blind)
        if plan.block.mask.padded:
            unpadded = b.op("Cast", inputs.newest(inputs.ones_bt), to=TensorProto.BOOL)
            faulty = b.op("And", faulty, b.along("Unsqueeze", unpadded, [1]))
        return self._count(faulty)
