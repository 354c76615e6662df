"""Evens out the channels of each product's input before it is rounded, as SmoothQuant does.

A few loud channels set a token's scale, and leave the others few integers. x @ W equals (x / f) @ (f * W) for any
factors f, so a loud channel is divided by a factor that its weights take up. The division is folded into the constants
that made x where nothing else would see it, and is a node of its own otherwise.

With a and w the root mean squares of a channel's activations and weights, the rounding error's variance goes roughly
as sum((a / f)²) * sum((w * f)²). That is least for f = sqrt(a / w).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from onnx import TensorProto, helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.ops import MS, RESHAPES
from gqa_fuser.graph.traversal import reachable
from gqa_fuser.graph.weights import Array
from gqa_fuser.quantization.matrices import Matrix, Product
from gqa_fuser.quantization.readers import value_readers
from gqa_fuser.quantization.samples import ByTensor, Channels
from gqa_fuser.quantization.views import with_values

# Relative to the median channel. An input that calibration saw silent may be loud on other samples.
_QUIETEST_INPUT = 0.1
_QUIETEST_WEIGHTS = 1e-3
_WORTH_A_NODE = 1.5  # the gain from which a division that cannot be folded is made

# The positions of each norm's weight and bias.
_NORMS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    MS + "SkipLayerNormalization": (2, 3),
    MS + "SkipSimplifiedLayerNormalization": (2,),
}
# Dividing a channel of the first input by a positive number does the same to the result.
_HOMOGENEOUS = {"Identity", "Neg", "Relu", "LeakyRelu", "Div"}

# A place to fold factors into: a node's constant input, or with None the scales of a quantized product.
Fold = tuple[Node, int | None]


class Smoothing:
    """The factors of each matrix, and where its inputs are divided by them."""

    def __init__(
        self, facts: Facts, products: Mapping[Matrix, Sequence[Product]], channels: ByTensor[Channels]
    ) -> None:
        self.of_matrix: dict[Matrix, Array] = {}  # what its columns are multiplied by
        self.of_result: dict[Node, Array] = {}  # what a product's result is divided by, for a later product's sake
        self.unfolded: set[Node] = set()  # the products that divide their input themselves
        self._facts = facts
        self._constants: dict[Node, dict[int, Array]] = {}  # the factors that divide a node's inputs, by position
        self._products = {each.node: each for listed in products.values() for each in listed}
        for matrices, readers in _groups(products):
            if any(self._products[node].is_input_transposed for nodes in readers.values() for node in nodes):
                continue  # calibration and the folds take the last axis for the channels
            inputs_k = _loudness([seen.squares for x in readers if (seen := channels.get(x))], _QUIETEST_INPUT)
            weights_k = None if inputs_k is None else _loudness(self._squares(matrices), _QUIETEST_WEIGHTS)
            if inputs_k is not None and weights_k is not None:
                self._smooth(matrices, readers, inputs_k, weights_k)

    def _squares(self, matrices: Sequence[Matrix]) -> list[Array]:
        return [Channels.of(values).squares for _, values in with_values(matrices, self._facts.index.model.weights)]

    def _smooth(
        self, matrices: Sequence[Matrix], readers: Mapping[Tensor, set[Node]], inputs_k: Array, weights_k: Array
    ) -> None:
        folds = {x: self._folds(x, nodes, len(inputs_k)) for x, nodes in readers.items()}
        gain = (inputs_k @ inputs_k) * (weights_k @ weights_k) / (inputs_k @ weights_k) ** 2
        if gain < _WORTH_A_NODE and not all(folds.values()):
            return
        factors_k = np.sqrt(inputs_k / weights_k).astype(np.float32)
        self.of_matrix |= dict.fromkeys(matrices, factors_k)
        for x, found in folds.items():
            if not found:
                self.unfolded |= readers[x]
            for node, position in found:
                if position is None:
                    self.of_result[node] = factors_k
                else:
                    self._constants.setdefault(node, {})[position] = factors_k

    def fold(self, builder: Callable[[Scope], Builder]) -> None:
        """Write each node whose constants take up factors anew. Other nodes may share the old constants."""
        for node, factors in self._constants.items():
            inputs: list[Argument] = list(node.inputs)
            for position, factors_k in factors.items():
                stored = node.required(position).stored
                assert stored
                inputs[position] = self._facts.index.model.weights.array(stored) / factors_k
            attributes = {each.name: helper.get_attribute_value(each) for each in node.proto.attribute}
            builder(node.scope).node(node.op, inputs, node.proto.output, node.proto.name, **attributes)

    def _folds(self, tensor: Tensor, readers: set[Node], width: int) -> list[Fold]:
        """The places at which a division divides this tensor's channels, and changes nothing else. Empty if none do."""
        info = self._facts[tensor]
        has_channels = info.dtype == TensorProto.FLOAT and (info.shape or ())[-1:] == (width,)
        if not (has_channels and tensor.producer and value_readers(tensor) == readers):
            return []
        node = tensor.producer.original
        if tensor is not node.outputs[0]:
            return []
        if node in self._products:
            return [(node, None)] if self._products[node].is_plain and not self._products[node].bias else []
        if node.op in _NORMS:
            return self._into_all(node, [each for each in _NORMS[node.op] if node.input(each)], width)
        if node.op in ("Add", "Sub"):
            return self._into_all(node, [0, 1], width)
        if node.op == "Mul":
            return self._into(node, 1, width) or self._into(node, 0, width)
        # A reshape leaves each value in its channel, since its input is held to the same last axis.
        if node.op in _HOMOGENEOUS | RESHAPES or self._selects_tokens(node):
            return self._into(node, 0, width)
        return []

    def _into(self, node: Node, position: int, width: int) -> list[Fold]:
        tensor = node.required(position)
        if tensor.stored is None:
            return self._folds(tensor, {node}, width)
        sizes = [size for size in tensor.stored.dims if size != 1]
        is_vector = sizes == [width] and tensor.stored.dims[-1] == width
        is_broadcast = not sizes and node.op in ("Add", "Sub", "Mul")
        return [(node, position)] if is_vector or is_broadcast else []

    def _into_all(self, node: Node, positions: Sequence[int], width: int) -> list[Fold]:
        found = [self._into(node, position, width) for position in positions]
        return [fold for folds in found for fold in folds] if all(found) else []

    def _selects_tokens(self, node: Node) -> bool:
        if node.op != "Gather":
            return False
        rank = len(self._facts[node.required(0)].shape or ())
        return rank > 1 and node.get("axis", 0) % rank != rank - 1


def _groups(products: Mapping[Matrix, Sequence[Product]]) -> Iterator[tuple[list[Matrix], dict[Tensor, set[Node]]]]:
    """The matrices that must have the same factors, each group with its inputs and the products that read those.

    An input is rounded once for all its matrices, and a matrix is stored once for all its inputs.
    """
    matrices_of: dict[Tensor, list[Matrix]] = {}
    for matrix, listed in products.items():
        for product in listed:
            matrices_of.setdefault(product.input, []).append(matrix)
    grouped: set[Matrix] = set()
    for first in products:
        if first in grouped:
            continue
        group = list(reachable([first], lambda matrix: (m for p in products[matrix] for m in matrices_of[p.input])))
        grouped.update(group)
        readers: dict[Tensor, set[Node]] = {}
        for product in (each for matrix in group for each in products[matrix]):
            readers.setdefault(product.input, set()).add(product.node)
        yield group, readers


def _loudness(squares: Sequence[Array], least: float) -> Array | None:
    """Each channel's root mean square over the median channel's, from sums of squares. None if they tell nothing."""
    roots_k = np.sqrt(np.sum(squares, axis=0))
    if not (np.isfinite(roots_k).all() and roots_k.any()):
        return None
    return np.asarray(np.maximum(roots_k / np.median(roots_k[roots_k > 0]), least))
