"""Describe a model's inputs and their roles for the report."""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Atom, Monomial, Size, terms
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.report import Input


def describe_inputs(facts: Facts) -> tuple[Input, ...]:
    return tuple(_input(facts, tensor) for tensor in facts.signature.roles)


def _input(facts: Facts, tensor: Tensor) -> Input:
    signature = facts.signature
    info = facts[tensor]
    kind = None
    length = None
    output = None
    for state in signature.states:
        if state.input is tensor:
            kind = state.kind.value
            length = state.length
            output = state.output.name if state.output else None
    for mask in signature.masks:
        if mask.input is tensor:
            kind = mask.kind.value
            length = mask.keys
    return Input(
        name=tensor.name,
        role=signature.roles[tensor].value,
        dtype=_type_name(info.dtype),
        shape=None if info.shape is None else tuple(map(written_size, info.shape)),
        kind=kind,
        length=None if length is None else written_size(length),
        output=output,
        stated=tensor in signature.stated,
    )


def _type_name(dtype: int) -> str:
    if dtype == TensorProto.UNDEFINED:
        return "not a tensor"
    return "string" if dtype == TensorProto.STRING else numpy_type(dtype).name


def written_size(size: Size) -> int | str:
    if isinstance(size, int):
        return size
    named = sorted(_term(monomial, factor) for monomial, factor in terms(size).items() if monomial)
    constant = terms(size).get(())
    return " + ".join([*named, str(constant)] if constant else named)


def _term(monomial: Monomial, factor: int) -> str:
    factors = [_atom(atom) for atom in monomial]
    return " * ".join(factors if factor == 1 else [str(factor), *factors])


def _atom(atom: Atom) -> str:
    if not atom.function:
        return atom.name
    return f"{atom.function}({', '.join(str(written_size(each)) for each in atom.arguments)})"
