"""A rotary table that holds a short and a long table, stacked. Only a provider's option in the config shows that."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config, number
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.functions import unique
from gqa_fuser.graph.index import Index, Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.runtime.gqa import Gqa

STACKS_TABLES = "multiRotaryCacheConcatOffset"


def unstacked(model: Model, config: Config) -> Model:
    """The model with an If in place of the provider's option, as the builder writes it for the CPU."""
    option = config.provider_option(STACKS_TABLES)
    if option is None:
        return model
    offset = number(option)
    if offset is None or not offset.is_integer() or offset < 1:
        raise InputError(
            f"genai_config.json has {option!r} as {STACKS_TABLES}. Make it the first row of the long table."
        )
    index = Index(model)
    b = Builder(model.opset, index.names, "gqa_fuser/unstacked")
    halves = _Halves(index, int(offset))
    chosen: dict[object, list[str]] = {}
    for node in filter(_rotates, index.main.leaves()):
        gqa = Gqa.read(node)
        key = (gqa.total_sequence_length, gqa.cos_cache, gqa.sin_cache)
        if key not in chosen:
            is_long = b.op("Greater", b.cast(gqa.total_sequence_length, TensorProto.INT64), int(offset))
            short, long = zip(halves.of(gqa.cos_cache), halves.of(gqa.sin_cache), strict=True)
            chosen[key] = b.choose(is_long, long, short, halves.weights[0].data_type)
        cos, sin = chosen[key]
        replace(gqa.with_inputs(node.proto.input), cos_cache=cos, sin_cache=sin).write(
            b, node.proto.output, node.proto.name
        )
    return splice(index, {index.main: b.finish()}, halves.weights) if chosen else model


class _Halves:
    def __init__(self, index: Index, offset: int) -> None:
        self._index = index
        self._offset = offset
        self.weights: list[TensorProto] = []

    def of(self, table: Tensor | None) -> list[str]:
        """The short rows and the long rows, as weights of their own."""
        stored = table.stored if table else None
        if stored is None or len(stored.dims) != 2 or stored.dims[0] <= self._offset:
            raise InputError(
                f"genai_config.json sets {STACKS_TABLES}, and the model has no rotary table with more than "
                f"{self._offset} rows. Remove that option."
            )
        return [self._part(stored, rows) for rows in (slice(self._offset), slice(self._offset, None))]

    def _part(self, stored: TensorProto, rows: slice) -> str:
        store = self._index.model.weights
        shape = (len(range(stored.dims[0])[rows]), stored.dims[1])
        part = store.deferred(stored.data_type, shape, lambda: store.array(stored)[rows])
        part.name = unique("gqa_fuser/unstacked/table", self._index.names)
        self.weights.append(part)
        return str(part.name)


def require_one_rotary_table(config: Config, facts: Facts) -> None:
    """Raise Refuse if the config says that the table is stacked.

    That refuses every layer, since writing any of them without the option would leave the others with the wrong table.
    """
    offset = config.provider_option(STACKS_TABLES)
    if not offset:
        return
    nodes = (node.original for node in facts.index.nodes())
    tables = (Gqa.read(node).cos_cache for node in nodes if _rotates(node))
    if any(table and table.stored is not None for table in tables):
        raise Refuse(
            Code.OPERATOR_FORM,
            f"the model's rotary table is two stacked ones, and only the provider's option {STACKS_TABLES} = "
            f"{offset} in genai_config.json switches between them (fusing for the CPU puts that switch in the graph)",
        )


def _rotates(node: Node) -> bool:
    return node.op == GQA and bool(Gqa.read(node).do_rotary)
