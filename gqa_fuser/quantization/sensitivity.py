"""Measures what rounding each matrix costs, on the model itself, by rounding one matrix at a time.

A probe of the model has each matrix twice, rounded and exact, and a switch that chooses between them. The runs that
differ only in a later switch share their earlier stages.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from onnx import TensorProto, numpy_helper

from gqa_fuser.analysis.derive import derive_rewritten
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.graph.build import Argument, Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Node, Scope
from gqa_fuser.graph.weights import Array
from gqa_fuser.options import Progress
from gqa_fuser.quantization.block_encoding import BlockFormat, Blocks
from gqa_fuser.quantization.matrices import Matrix, ModelWeights
from gqa_fuser.quantization.products import product_of
from gqa_fuser.quantization.samples import Samples
from gqa_fuser.verification.generator import Generator, gives_one_token, predicts_tokens

_ALL = np.iinfo(np.int32).max
_TOGETHER = 32  # runs that go through the stages together. The activations of all are in memory at once


def rounding_costs(
    weights: ModelWeights,
    forms: Mapping[Matrix, BlockFormat],
    samples: Samples,
    fill: Callable[[Sequence[Blocks]], None],
    progress: Progress,
) -> dict[Matrix, float]:
    """What each matrix alone loses in its form. The costs add up, and share a unit. Raises CannotRun.

    `fill` gives encodings their data.
    """
    probe, switches = _probe(weights, forms, samples, fill)
    generator = Generator(probe, samples.keeps, switches=list(switches.values()))
    logits, predicts = probe.signature.logits.name, predicts_tokens(samples.facts)
    all_off = dict.fromkeys(switches.values(), np.array([0], np.int64))
    costs = dict.fromkeys(switches, 0.0)
    groups = [list(switches)[first : first + _TOGETHER] for first in range(0, len(switches), _TOGETHER)]
    work = [(batch, group) for batch in samples.short_batches for group in groups]
    for done, (batch, group) in enumerate(work):
        progress("Measuring each matrix", done, len(work))
        runs = [generator.start(batch) for _ in range(len(group) + 1)]
        for run, matrix in zip(runs, [None, *group], strict=True):
            run.inputs |= all_off | ({switches[matrix]: np.array([_ALL], np.int64)} if matrix else {})
        for number, outputs in generator.steps(runs, None if gives_one_token(probe) else 0, [logits]):
            if number == 0:
                exact = _Exact(outputs[logits], predicts)
            else:
                costs[group[number - 1]] += exact.distance(outputs[logits])
    return costs


class _Exact:
    """The exact model's main output in one step."""

    def __init__(self, values: Array, are_logits: bool) -> None:
        self._values_tc = _by_token(values)
        self._weights_tc = None
        if are_logits:
            self._weights_tc = np.exp(self._values_tc - self._values_tc.max(axis=1, keepdims=True))
            self._weights_tc /= self._weights_tc.sum(axis=1, keepdims=True)

    def distance(self, values: Array) -> float:
        """The squared error. For logits, the variance of their change, which is twice a small KL divergence."""
        with np.errstate(all="ignore"):
            change_tc = _by_token(values) - self._values_tc
            if self._weights_tc is None:
                distance = np.einsum("tc,tc->", change_tc, change_tc)
            else:
                change_tc[self._weights_tc == 0] = 0  # such as a token that is banned with minus infinity
                change_tc -= np.einsum("tc,tc->t", self._weights_tc, change_tc)[:, None]
                distance = np.einsum("tc,tc,tc->t", self._weights_tc, change_tc, change_tc).sum()
        return float(distance) if np.isfinite(distance) else np.inf


def _by_token(values: Array) -> Array:
    return np.atleast_2d(values).reshape(-1, np.atleast_2d(values).shape[-1]).astype(np.float32, copy=False)


def _probe(
    weights: ModelWeights,
    forms: Mapping[Matrix, BlockFormat],
    samples: Samples,
    fill: Callable[[Sequence[Blocks]], None],
) -> tuple[Facts, dict[Matrix, str]]:
    """The probe, and the name of each matrix's switch, in the order in which the model first multiplies by them."""
    facts, index = samples.facts, samples.facts.index
    builders = {scope: Builder(index.model.opset, index.names, "gqa_fuser/probe") for scope in index.main.walk()}
    switches = {matrix: _Switch(matrix, form, facts, builders) for matrix, form in forms.items()}
    fill([switch.rounded for switch in switches.values()])
    products = {twin: own for product, own in weights.products.items() for twin in samples.twins.of(product.node)}
    for node, matrices in products.items():
        if switches.keys() >= set(matrices) and (found := product_of(facts, node)):
            found[0].write(builders[node.scope], [switches[matrix].product for matrix in matrices])
    for matrix, switch in switches.items():
        for node in dict.fromkeys(twin for own in weights.matrices[matrix].lookups for twin in samples.twins.of(own)):
            switch.lookup(builders[node.scope], node)
    used = {matrix: switch for matrix, switch in switches.items() if switch.is_used}
    additions = {scope: b.finish() for scope, b in builders.items()}
    model = splice(index, additions, [stub for switch in used.values() for stub in switch.stubs])
    return derive_rewritten(model, facts), {matrix: switch.name for matrix, switch in used.items()}


class _Switch:
    """A matrix in both forms. The switch is the number of rows of the batch that get the rounded one."""

    def __init__(self, matrix: Matrix, form: BlockFormat, facts: Facts, builders: Mapping[Scope, Builder]) -> None:
        self.rounded = Blocks(matrix, form, facts, builders[facts.index.main], level=lambda node: 0)
        self.name = unique(f"{matrix.tensor.name}/switch", facts.index.names)
        self._index = facts.index
        self._exact: list[TensorProto] = []

    @property
    def is_used(self) -> bool:
        return bool(self._exact)

    @property
    def stubs(self) -> list[TensorProto]:
        return [*self.rounded.stubs, *self._exact, numpy_helper.from_array(np.array([0], np.int64), self.name)]

    def _stored(self, view: Matrix) -> str:
        store = self._index.model.weights
        self._exact.append(store.deferred(view.dtype, view.shape, lambda: view.values(store)))
        self._exact[-1].name = unique(f"{view.tensor.name}/exact", self._index.names)
        return self._exact[-1].name

    @cached_property
    def _inputs_first(self) -> str:
        return self._stored(self.rounded.matrix.transposed())

    def _parts(self, b: Builder, batch: Argument) -> tuple[str, str]:
        return b.op("Slice", batch, [0], self.name, [0]), b.op("Slice", batch, self.name, [_ALL], [0])

    def product(self, b: Builder, node: Node, x: Argument, output: str) -> None:
        first, rest = self._parts(b, x)
        rounded = b.name("rounded")
        self.rounded.product(b, node, first, rounded)
        b.node("Concat", [rounded, b.op("MatMul", rest, self._inputs_first)], [output], axis=0)

    def lookup(self, b: Builder, node: Node) -> None:
        first, rest = self._parts(b, node.required(1))
        rounded = b.name("rounded")
        self.rounded.lookup(b, node, first, rounded)
        b.node("Concat", [rounded, b.op("Gather", self._stored(self.rounded.matrix), rest)], [node.output.name], axis=0)
