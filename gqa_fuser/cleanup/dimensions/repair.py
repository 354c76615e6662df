"""Compare every declared dimension with the derived one, and write the repairs into a copy of the model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import onnx

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.analysis.tensor_info import TensorInfo
from gqa_fuser.cleanup.dimensions.expressions import Expression, parse
from gqa_fuser.cleanup.dimensions.names import Declaration, DimensionNames, Verdict, judge, new_finding
from gqa_fuser.cleanup.dimensions.proven_sizes import Axes, proven_facts, provider_sized_axes
from gqa_fuser.files.config import Config
from gqa_fuser.graph.index import Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.report import DimFinding

_Kind = Literal["input", "output", "inner"]  # "input" and "output" are those of the main graph

_WORST_FIRST = ("false", "unknown", "note")


@dataclass(frozen=True)
class Repaired:
    model: Model
    findings: tuple[DimFinding, ...]
    renamed: dict[str, str]


def repair(assumed: Facts, config: Config, renames: Mapping[str, str] | None = None) -> Repaired:
    facts = proven_facts(assumed)
    unsized = provider_sized_axes(facts, config)
    model = facts.index.model.copy()
    names = DimensionNames(facts, unsized)
    if renames:
        # Names that only outputs and value_info use get their meaning in a first pass.
        scratch = facts.index.model.copy()
        _DimensionRepairer(facts, names, unsized).visit(facts.index.main, scratch.proto.graph)
        names.rename(renames, _names_in(model.proto.graph))
    checker = _DimensionRepairer(facts, names, unsized)
    checker.visit(facts.index.main, model.proto.graph)
    renamed = _changed_names(names)
    if renames:
        renamed.update(renames)
    return Repaired(model, checker.grouped(), renamed)


def dimension_names(model: Model) -> set[str]:
    return {str(name) for name in _names_in(model.proto.graph)}


def _names_in(main: onnx.GraphProto) -> set[Expression]:
    texts: set[str] = set()
    for graph in (main, *graphs_in(main.node)):
        for value in (*graph.input, *graph.output, *graph.value_info):
            dims = value.type.tensor_type.shape.dim
            texts.update(str(dim.dim_param) for dim in dims if dim.dim_param)
    return {symbol for text in texts for symbol in parse(text).free_symbols}


def _changed_names(names: DimensionNames) -> dict[str, str]:
    """The new spelling of each input dimension name that the repair changes."""
    final = {str(text): names.spell(size) for text, size in names.meaning.items() if text in names.defined}
    return {old: new for old, new in final.items() if old != new}


@dataclass(frozen=True)
class _Group:
    """A finding, and the tensors that it holds for."""

    finding: DimFinding
    tensors: dict[str, None]  # a set that keeps its order


class _DimensionRepairer:
    def __init__(self, facts: Facts, names: DimensionNames, unsized: Axes) -> None:
        self._facts = facts
        self._unsized = unsized
        # the first declaration of each tensor name, which is the one that a report means
        self._first: dict[str, onnx.ValueInfoProto] = {}
        self._names = names
        self._groups: dict[tuple[object, ...], _Group] = {}
        self._verdicts: dict[tuple[object, ...], Verdict] = {}

    def grouped(self) -> tuple[DimFinding, ...]:
        findings = [replace(group.finding, tensors=tuple(group.tensors)) for group in self._groups.values()]
        return tuple(sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.severity)))

    def visit(self, scope: Scope, graph: onnx.GraphProto) -> None:
        """Repair `graph`, which is a copy of the scope's, and its subgraphs."""
        is_main = scope.owner is None
        for value in graph.input:
            self._repair_value(scope, value, "input" if is_main else "inner")
        for value in graph.output:
            self._repair_value(scope, value, "output" if is_main else "inner")
        self._repair_value_info(scope, graph)
        for body, subgraph in _subgraphs(scope, graph):
            self.visit(body, subgraph)

    def _repair_value_info(self, scope: Scope, graph: onnx.GraphProto) -> None:
        stale = []
        for position, value in enumerate(graph.value_info):
            exists = self._repair_value(scope, value, "inner")
            if not exists:
                stale.append(position)
        for position in reversed(stale):
            del graph.value_info[position]

    def _repair_value(self, scope: Scope, value: onnx.ValueInfoProto, kind: _Kind) -> bool:
        """Repair one declaration. False if its tensor does not exist."""
        tensor = scope.lookup(value.name)
        self._first.setdefault(value.name, value)
        if tensor is None:
            finding = new_finding("note", "value_info", None, "value_info for a tensor that does not exist")
            self._add(scope, value, finding)
            return False
        info = self._facts.seen_from(scope, tensor)
        if tensor.is_input and tensor.constant is not None:  # a caller may give it another shape than its default's
            info = TensorInfo(info.dtype)
            kind = "inner"
        if value.type.HasField("tensor_type") and value.type.tensor_type.HasField("shape"):
            if kind == "inner":
                self._repair_type(scope, value, info)
            self._repair_rank(scope, value, info)
            self._repair_dims(scope, value, info, kind)
        return True

    def _repair_type(self, scope: Scope, value: onnx.ValueInfoProto, info: TensorInfo) -> None:
        declared = value.type.tensor_type
        if not info.dtype or declared.elem_type in (onnx.TensorProto.UNDEFINED, info.dtype):
            return
        was = _type_name(declared.elem_type)
        now = _type_name(info.dtype)
        self._add(scope, value, new_finding("false", was, now, f"declared as {was}, but the graph computes {now}"))
        declared.elem_type = info.dtype

    def _repair_rank(self, scope: Scope, value: onnx.ValueInfoProto, info: TensorInfo) -> None:
        """A shape of the wrong rank becomes one of the right rank, with every dimension left open."""
        dims = value.type.tensor_type.shape.dim
        if info.shape is None or len(info.shape) == len(dims):
            return
        was = f"rank {len(dims)}"
        now = f"rank {len(info.shape)}"
        self._add(scope, value, new_finding("false", was, now, f"declared with {was}, but the graph computes {now}"))
        del dims[:]
        dims.extend(onnx.TensorShapeProto.Dimension() for _ in info.shape)

    def _repair_dims(self, scope: Scope, value: onnx.ValueInfoProto, info: TensorInfo, kind: _Kind) -> None:
        dims = value.type.tensor_type.shape.dim
        no_past = self._facts.past(scope) != self._facts.signature.past
        for axis, (dim, size) in enumerate(zip(dims, _sizes(info), strict=False)):
            text = _read(dim)
            if (value.name, axis) in self._unsized:
                verdict = self._verdict(text, None, "inner", no_past)
            else:
                verdict = self._verdict(text, size, kind, no_past)
            if verdict.finding:
                self._add(scope, value, replace(verdict.finding, axis=axis))
            if verdict.repaired != text:
                _write(dim, verdict.repaired)

    def _verdict(self, text: Declaration, size: Size | None, kind: _Kind, no_past: bool) -> Verdict:
        key = (text, size, kind, no_past)
        if key not in self._verdicts:
            verdict = judge(self._names, text, size, no_past)
            self._verdicts[key] = verdict if _is_reported(verdict, text, kind) else Verdict(verdict.repaired)
        return self._verdicts[key]

    def _add(self, scope: Scope, value: onnx.ValueInfoProto, finding: DimFinding) -> None:
        """Record a finding. If the name was declared before, as a branch's outputs often are, the place is added."""
        key = (finding.severity, finding.axis, finding.declared, finding.actual, finding.message)
        tensors = self._groups.setdefault(key, _Group(finding, {})).tensors
        if self._first[value.name] is value or value.name in tensors:
            tensors[value.name] = None
        else:
            place = "/".join(scope.branch) or "value_info"
            tensors[f"{value.name} (in {place})"] = None


def _is_reported(verdict: Verdict, text: Declaration, kind: _Kind) -> bool:
    if verdict.finding is None or (verdict.is_minor and kind == "inner"):
        return False
    changes_nothing = verdict.finding.actual == text
    return not changes_nothing or (kind != "input" and verdict.finding.severity == "false")


def _subgraphs(scope: Scope, graph: onnx.GraphProto) -> Iterator[tuple[Scope, onnx.GraphProto]]:
    """The subgraphs of the nodes of `graph`, which is a copy of the scope's, each with its own scope."""
    for proto in graph.node:
        attributes = [attribute for attribute in proto.attribute if attribute.type == onnx.AttributeProto.GRAPH]
        if not attributes:
            continue
        first_output = next(filter(None, proto.output))
        owner = scope.tensors[first_output].producer
        if owner is None:
            continue
        for attribute in attributes:
            if attribute.name in owner.bodies:
                yield owner.bodies[attribute.name], attribute.g


def _type_name(dtype: int) -> str:
    known = dtype in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(dtype)).lower() if known else f"type {dtype}"


def _sizes(info: TensorInfo) -> Iterable[Size | None]:
    if info.shape is None:
        return itertools.repeat(None)
    return info.shape


def _read(dim: onnx.TensorShapeProto.Dimension) -> Declaration:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return str(dim.dim_param) or None


def _write(dim: onnx.TensorShapeProto.Dimension, value: Declaration) -> None:
    if isinstance(value, int):
        dim.dim_value = value
    elif value is not None:
        dim.dim_param = value
