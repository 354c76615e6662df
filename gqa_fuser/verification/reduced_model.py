"""A copy of a model that the installed CPU provider can run in little memory, whatever the model was written for."""

from __future__ import annotations

import copy
import math
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import lengths_in
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import CASTS, GQA, MATRIX_PRODUCTS, MOVES
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import graphs_in, tensors_in
from gqa_fuser.runtime.fused_nodes import FusedNodes, gqa_nodes
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.runtime.on_cpu import on_cpu
from gqa_fuser.verification.narrow_weights import Narrower

_FEWEST_WEIGHTS = 16  # a smaller tensor may be a scale or a bound that has to be exact
_MIB = 2**20
_MOST_AS_IT_IS = 16 * _MIB  # of weights
_MOST_WHEN_NARROW = 128 * _MIB


def is_large(model: Model) -> bool:
    return model.weight_bytes > _MOST_AS_IT_IS


def is_small_enough(narrow: Model) -> bool:
    return narrow.weight_bytes <= _MOST_WHEN_NARROW


def runnable_copy(facts: Facts, for_the_cpu: bool) -> Model:
    """The model in its own types, with narrow weights if it is large. `for_the_cpu` adapts its attention nodes."""
    model = facts.index.model
    narrow = is_large(model)
    if not narrow and not for_the_cpu:
        return model
    return _with_other_nodes(facts, narrow, adapts=for_the_cpu)


def widened(model: Model) -> Model:
    """A copy in which half precision has become float32."""
    model = model.copy()
    _widen(model)
    return model


def reduced_model(facts: Facts, narrow: bool, jitter: float = 0.0) -> bytes:
    """Serialize a float32 copy of the model, with narrow weights if `narrow`, and with the relative error `jitter` in
    each weight. Raises Refuse if the copy would still be large.
    """
    model = facts.index.model
    if narrow or any(node.op == GQA for scope in facts.index.main.walk() for node in scope.originals()):
        model = _with_other_nodes(facts, narrow, _of_cached_tokens(facts) if narrow else ())
    if not is_small_enough(model):
        size = model.weight_bytes // _MIB
        raise Refuse(Code.NO_MATCH, f"{size:,} MiB of its weights are of a kind that cannot be made narrow")
    model = model.copy()
    for tensor in _widen(model):
        model.weights.fill(tensor)
        if jitter and tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims) >= _FEWEST_WEIGHTS:
            _jitter(tensor, jitter)
    return bytes(model.proto.SerializeToString())


def _jitter(tensor: TensorProto, jitter: float) -> None:
    values = numpy_helper.to_array(tensor)
    factors = np.random.default_rng(0).uniform(1 - jitter, 1, values.shape)
    tensor.CopyFrom(numpy_helper.from_array((values * factors).astype(np.float32), tensor.name))


def for_the_cpu(facts: Facts) -> Model:
    """A copy with the model's own weights and types, whose GroupQueryAttention nodes the CPU provider can run."""
    return _with_other_nodes(facts, narrow=False)


def rounding_copy(facts: Facts) -> Model:
    """A float32 copy with the model's own weights, which rounds each result of half precision as a GPU does.

    The CPU provider would skip most of those roundings in float16, and with them any overflow.
    """
    index = Index(for_the_cpu(facts))
    types = {tensor.name: facts[tensor].dtype for scope in facts.index.main.walk() for tensor in scope.tensors.values()}
    model = index.model.copy()
    _widen(model)
    for graph in (model.proto.graph, *graphs_in(model.proto.graph.node)):
        nodes = [each for node in graph.node for each in _rounded(node, types, index.names)]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _rounded(node: onnx.NodeProto, types: Mapping[str, int], taken: set[str]) -> list[onnx.NodeProto]:
    nodes = [copy.deepcopy(node)]
    only_copies = node.op_type in (MOVES - CASTS) | {"Constant", "If"}
    for position, name in enumerate(() if only_copies else node.output):
        if types.get(name) in HALVES:
            wide, half = (unique(f"{name}/{stage}", taken) for stage in ("unrounded", "rounded"))
            nodes[0].output[position] = wide
            nodes.append(helper.make_node("Cast", [wide], [half], to=types[name]))
            nodes.append(helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT))
    return nodes


def _of_cached_tokens(facts: Facts) -> set[str]:
    """The outputs of the products that project a latent cache.

    A fused model has their weights in another form, so they are not narrowed.
    """
    products = [node for node in facts.index.nodes() if node.op in MATRIX_PRODUCTS]
    sizes = {node.output.name: facts[node.required(0)].shape or () for node in products}
    return {name for name, shape in sizes.items() if any(lengths_in(size or 0) for size in shape)}


def _with_other_nodes(facts: Facts, narrow: bool, whole: Container[str] = (), adapts: bool = True) -> Model:
    """`whole` names the products that keep their weights. With `adapts`, attention nodes are made fit for the CPU."""
    index = facts.index
    model = index.model
    types = {node.output.name: facts[node.output].dtype for node in gqa_nodes(index)}
    if any(node.origin for node in index.nodes()):
        index = Index(model)  # one without decompositions
    else:
        index = copy.copy(index)
        index.names = set(index.names)  # the new names are not to be taken in the model's own index
    fused = FusedNodes(index)
    narrower = Narrower(index)
    additions = {}
    for number, scope in enumerate(index.main.walk()):
        b = Builder(model.opset, index.names, f"gqa_fuser/reduced_{number}")
        for node in scope.leaves():
            if node.op == GQA and adapts:
                dtype = types.get(node.output.name) or TensorProto.FLOAT
                _grouped(b, node, fused.keys_seen(node), dtype, narrower if narrow else None)
            elif narrow and not any(name in whole for name in node.proto.output):
                narrower.narrow(b, node)
        if b.taken_over:
            additions[scope] = b.finish()
    return splice(index, additions, narrower.weights)


def _grouped(b: Builder, node: Node, keys_seen: int | None, dtype: int, narrower: Narrower | None) -> None:
    given = Gqa.read(node)
    gqa = given.with_inputs(node.proto.input)
    if narrower and gqa.cos_cache:
        cos = b.argument(narrower.first_rows(given.cos_cache))
        sin = b.argument(narrower.first_rows(given.sin_cache))
        gqa = replace(gqa, cos_cache=cos, sin_cache=sin)
    on_cpu(b, gqa, keys_seen, dtype).write(b, node.proto.output, node.proto.name)


def _widen(whole: Model) -> list[TensorProto]:
    """Turn half precision into float32 in place, and return all the model's tensors.

    The CPU provider has no bfloat16 kernels, and in float16 one flipped rounding would hide the result.
    """
    model = whole.proto
    tensors = list(tensors_in(model))
    for tensor in tensors:
        if tensor.data_type in HALVES:
            whole.weights.convert(tensor, TensorProto.FLOAT)
    holders = [model.graph, *model.functions]
    graphs = [model.graph, *(graph for holder in holders for graph in graphs_in(holder.node))]
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in HALVES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    for function in model.functions:
        function.ClearField("value_info")
    for holder in (*graphs, *model.functions):
        for node in holder.node:
            _widen_cast(node)
    return tensors


def _widen_cast(node: onnx.NodeProto) -> None:
    for attribute in node.attribute if node.op_type == "Cast" else ():
        if attribute.name == "to" and attribute.i in HALVES:
            attribute.i = TensorProto.FLOAT
