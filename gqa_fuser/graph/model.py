"""A model's structure, and the store of its weights."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from gqa_fuser.graph.weights import Weights, tensors_in


@dataclass(frozen=True)
class Model:
    """A model whose large tensors are stubs."""

    proto: onnx.ModelProto
    weights: Weights
    path: Path | None = None
    data_files: frozenset[Path] = field(default_factory=frozenset)

    @property
    def opset(self) -> int:
        versions = [opset.version for opset in self.proto.opset_import if opset.domain in ("", "ai.onnx")]
        return max(versions, default=0)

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
