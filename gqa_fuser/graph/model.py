"""A model's structure, and the store of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from gqa_fuser.graph.fusion import Fusion
from gqa_fuser.graph.weights import Weights, graphs_in, is_stub, tensors_in


@dataclass(frozen=True)
class Model:
    """A model whose large tensors are stubs."""

    proto: onnx.ModelProto
    weights: Weights
    path: Path | None = None
    data_files: frozenset[Path] = field(default_factory=frozenset)
    fusion: Fusion | None = None  # None if gqa-fuser has not rewritten it
    fusion_in_metadata: Fusion | None = None  # what the record in `proto` says, which is stale after a pass
    has_half_scales: bool = False  # its file stores MatMulNBits' scales as float16, where that changes no value

    @property
    def opset(self) -> int:
        versions = [opset.version for opset in self.proto.opset_import if opset.domain in ("", "ai.onnx")]
        return max(versions, default=0)

    @cached_property
    def node_count(self) -> int:
        """The number of nodes, with those of subgraphs. It is counted once, so add or remove nodes only on a copy."""
        return sum(len(graph.node) for graph in (self.proto.graph, *graphs_in(self.proto.graph.node)))

    @cached_property
    def weight_bytes(self) -> int:
        """The total size of the large tensors. It is computed once, as `node_count` is."""
        return sum(self.weights.blob(tensor).size for tensor in tensors_in(self.proto) if is_stub(tensor))

    @property
    def interface(self) -> list[tuple[str, int]]:
        """The name and type of each input and output."""
        graph = self.proto.graph
        return [(value.name, value.type.tensor_type.elem_type) for value in (*graph.input, *graph.output)]

    def annotated(self, **changes: Any) -> Model:
        """The same graph, with these fields of `fusion` changed."""
        return replace(self, fusion=replace(self.fusion or Fusion(), **changes))

    def renamed(self, names: Mapping[str, str]) -> Model:
        """The same graph, whose annotations follow a renaming of its tensors that has been done."""
        return replace(self, fusion=self.fusion and self.fusion.renamed(names))

    def copy(self) -> Model:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    def whole(self) -> onnx.ModelProto:
        """An ordinary ModelProto, with every weight in memory."""
        proto = self.copy().proto
        for tensor in tensors_in(proto):
            self.weights.fill(tensor)
        return proto
