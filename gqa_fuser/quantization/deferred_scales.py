"""Finds the integer products whose result need not be scaled back, since only another integer product reads it.

Rounding a token by its own largest value gives the same integers whatever positive factor the token has. So in
down(silu(gate(x)) * up(x)), the token's scale can be left off the widest tensor, up(x), and put on down's result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import TensorProto

from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.quantization.products import Product
from gqa_fuser.quantization.readers import value_readers

_HOMOGENEOUS = {"Mul", "Relu", "LeakyRelu"}  # a positive factor of any one input is a factor of the result


def deferred_scales(products: Iterable[Product]) -> dict[Node, list[Node]]:
    """For some products, the earlier ones that leave their tokens' scales to it."""
    plain = [each for each in products if each.is_plain and each.dtype == TensorProto.FLOAT]
    inputs = {each.node: each.input for each in plain}
    found: dict[Node, list[Node]] = {}
    for earlier in (each.node for each in plain if not each.bias):
        for later in _next_products(earlier.output, inputs):
            found.setdefault(later, []).append(earlier)
    return found


def _next_products(tensor: Tensor, inputs: Mapping[Node, Tensor]) -> set[Node]:
    """The products whose input has any positive factor that this tensor has. Empty if anything else would see it."""
    while (readers := value_readers(tensor)) and all(node.scope is tensor.scope for node in readers):
        if all(inputs.get(node) is tensor for node in readers):
            return readers
        node, *others = readers
        if others or node.op not in _HOMOGENEOUS:
            break
        tensor = node.output
    return set()
