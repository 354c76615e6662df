"""Compare every declared dimension with the derived one, and write the repairs into a copy of the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import onnx

from gqa_fuser.facts.inference import Facts
from gqa_fuser.facts.signature import PAST
from gqa_fuser.facts.size import Size
from gqa_fuser.facts.tensor_info import TensorInfo
from gqa_fuser.graph.index import Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.passes.dimensions.algebra import compare, to_sympy
from gqa_fuser.passes.dimensions.names import Names
from gqa_fuser.passes.dimensions.parse import Expression, name, parse, show
from gqa_fuser.report import DimFinding

Declaration = int | str | None
Severity = Literal["false", "unknown", "note"]


@dataclass(frozen=True)
class Repaired:
    model: Model
    findings: tuple[DimFinding, ...]
    renamed: dict[str, str]


@dataclass(frozen=True)
class _Verdict:
    repaired: Declaration
    finding: DimFinding | None = None


def repair(facts: Facts, renames: Mapping[str, str] | None = None) -> Repaired:
    model = facts.index.model.copy()
    checker = _Checker(facts)
    if renames:
        # Names that only outputs and value_info use get their meaning in a first pass.
        checker.visit(facts.index.main, facts.index.model.copy().proto.graph)
        names, checker = checker.names, _Checker(facts)
        names.rename(renames, _names_in(model.proto.graph))
        checker.names = names
    checker.visit(facts.index.main, model.proto.graph)
    names = checker.names
    renamed = {str(text): names.spell(size) for text, size in names.meaning.items() if text in names.defined}
    return Repaired(
        model, checker.grouped(), {old: new for old, new in renamed.items() if old != new} | dict(renames or {})
    )


def _names_in(main: onnx.GraphProto) -> set[Expression]:
    values = [v for graph in (main, *graphs_in(main.node)) for v in (*graph.input, *graph.output, *graph.value_info)]
    texts = {str(dim.dim_param) for value in values for dim in value.type.tensor_type.shape.dim if dim.dim_param}
    return {each for text in texts for each in parse(text).free_symbols}


class _Checker:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.names = Names(facts)
        self._found: dict[tuple[object, ...], tuple[DimFinding, dict[str, None]]] = {}
        self._verdicts: dict[tuple[object, ...], _Verdict] = {}

    def grouped(self) -> tuple[DimFinding, ...]:
        findings = [replace(finding, tensors=tuple(tensors)) for finding, tensors in self._found.values()]
        return tuple(sorted(findings, key=lambda finding: ("false", "unknown", "note").index(finding.severity)))

    def visit(self, scope: Scope, graph: onnx.GraphProto) -> None:
        for kind, values in (("input", graph.input), ("output", graph.output)):
            for value in values:
                self._value(scope, value, kind if scope.owner is None else "inner")
        stale = [position for position, value in enumerate(graph.value_info) if not self._value(scope, value, "inner")]
        for position in reversed(stale):
            del graph.value_info[position]
        for proto in graph.node:
            bodies = [attribute for attribute in proto.attribute if attribute.type == onnx.AttributeProto.GRAPH]
            owner = bodies and scope.tensors[next(filter(None, proto.output))].producer
            for attribute in bodies if owner else ():
                if owner and attribute.name in owner.bodies:
                    self.visit(owner.bodies[attribute.name], attribute.g)

    def _value(self, scope: Scope, value: onnx.ValueInfoProto, kind: str) -> bool:
        """Repair one declaration. False if it should go."""
        tensor, declared = scope.lookup(value.name), value.type.tensor_type
        if tensor is None:
            self._add(value.name, _finding("note", "value_info", None, "value_info for a tensor that does not exist"))
            return False
        info = self._facts.seen_from(scope, tensor)
        if not value.type.HasField("tensor_type") or not declared.HasField("shape"):
            return True
        if kind == "inner" and info.dtype and declared.elem_type not in (0, info.dtype):
            was, now = (_type_name(dtype) for dtype in (declared.elem_type, info.dtype))
            self._add(value.name, _finding("false", was, now, f"declared as {was}, but the graph computes {now}"))
            declared.elem_type = info.dtype
        dims = declared.shape.dim
        if info.shape is not None and len(info.shape) != len(dims):
            was, now = f"rank {len(dims)}", f"rank {len(info.shape)}"
            self._add(value.name, _finding("false", was, now, f"declared with {was}, but the graph computes {now}"))
            del dims[:]
            dims.extend(onnx.TensorShapeProto.Dimension() for _ in info.shape)
        no_past = self._facts.past(scope) != self._facts.signature.past
        for axis, (dim, actual) in enumerate(zip(dims, _sizes(info), strict=False)):
            key = (_read(dim), actual, kind, no_past)
            if key not in self._verdicts:
                self._verdicts[key] = self._judge(*key)
            verdict = self._verdicts[key]
            if verdict.finding:
                self._add(value.name, replace(verdict.finding, axis=axis))
            if verdict.repaired != key[0]:
                _write(dim, verdict.repaired)
        return True

    def _judge(self, text: Declaration, size: Size | None, kind: str, no_past: bool) -> _Verdict:
        names, public = self.names, kind != "inner"
        declared = None if text is None else parse(str(text))
        if size is None:
            unknown = _finding("unknown", str(text), None, "the size cannot be derived from the graph")
            respelled = (
                text if declared is None or names.respell(declared) == declared else show(names.respell(declared))
            )
            return _Verdict(respelled, unknown if public and text is not None else None)
        actual = to_sympy(size)
        proper: Declaration = size if isinstance(size, int) else names.spell(actual)
        if declared is None:
            return _Verdict(proper, _finding("note", "?", str(proper), "left open") if public else None)
        if declared.is_Symbol:
            names.meaning.setdefault(declared, actual)
        if not declared.free_symbols <= set(names.meaning):
            undefined = _finding("note", str(text), str(proper), "uses a name that no input defines")
            return _Verdict(proper, undefined if public else None)

        meant = declared.xreplace(names.meaning)
        given = names.fixed | ({name(PAST): 0} if no_past else {})
        outcome = compare(*(parse("0") + each.xreplace(given) for each in (meant, actual)))
        if isinstance(outcome, dict):
            example = {names.spell(name(each)): value for each, value in outcome.items()}
            message = f"declared as {text}, but it is {proper}"
            if declared.is_Symbol:
                message = f"'{text}' already stands for {names.spell(meant)}, but here it is {proper}"
            return _Verdict(
                proper, replace(_finding("false", str(text), str(proper), message), example=example or None)
            )
        if outcome is None:
            return _Verdict(
                proper, _finding("unknown", str(text), str(proper), "they agree at every size tried, unproven")
            )
        if isinstance(text, int) or (not isinstance(size, int) and names.is_proper(str(text), actual)):
            return _Verdict(text)
        message = "a fixed size written as text" if isinstance(size, int) else "true, but not the usual name"
        return _Verdict(proper, _finding("note", str(text), str(proper), message) if public else None)

    def _add(self, tensor: str, finding: DimFinding) -> None:
        key = (finding.severity, finding.axis, finding.declared, finding.actual, finding.message)
        self._found.setdefault(key, (finding, {}))[1][tensor] = None


def _finding(severity: Severity, declared: str, actual: str | None, message: str) -> DimFinding:
    return DimFinding(severity, (), None, declared, actual, message)


def _type_name(dtype: int) -> str:
    known = dtype in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(dtype)).lower() if known else f"type {dtype}"


def _sizes(info: TensorInfo) -> Iterator[Size | None]:
    yield from info.shape or ()
    while info.shape is None:
        yield None


def _read(dim: onnx.TensorShapeProto.Dimension) -> Declaration:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return str(dim.dim_param) or None


def _write(dim: onnx.TensorShapeProto.Dimension, value: Declaration) -> None:
    if isinstance(value, int):
        dim.dim_value = value
    elif value is not None:
        dim.dim_param = value
