"""Hand the cross caches over in half precision, so that they are cast once and not at every step.

Half precision leaves what passes between two graphs in float32, since either may be used with another precision of the
other. In genai's folder, the two are only used together.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnx import helper

from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.graph.edit import displaced, merged, splice
from gqa_fuser.graph.index import Index
from gqa_fuser.graph.model import Model


def taking_halves(decoder: Model, caches: Sequence[str]) -> tuple[Model, int]:
    """The decoder, and the type in which it takes these inputs: a half one, if it only ever cast them to that."""
    index = Index(decoder)
    inputs = [index.main.tensors[name] for name in caches]
    readers = [node for tensor in inputs for node in tensor.consumers if tensor in node.value_reads]
    types = {node.get("to") if node.op == "Cast" else 0 for node in readers}
    if len(types) != 1 or not types <= HALVES:
        return decoder, dict(decoder.interface)[caches[0]]
    (half,) = types
    return _declared_as(merged(index, readers, {node.output: node.required(0) for node in readers}), caches, half), half


def giving(encoder: Model, caches: Sequence[str], dtype: int) -> Model:
    """The encoder, with these outputs in that type."""
    others = [name for name in caches if dict(encoder.interface)[name] != dtype]
    if not others:
        return encoder
    index = Index(encoder)
    casts = [helper.make_node("Cast", [displaced(index.main, name)], [name], to=dtype) for name in others]
    return _declared_as(splice(index, {index.main: casts}), others, dtype)


def _declared_as(model: Model, names: Sequence[str], dtype: int) -> Model:
    graph = model.proto.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in names:
            value.type.tensor_type.elem_type = dtype
    return model
