"""The operator table: which nodes each provider has a kernel for in each release, and where those kernels fail.

`tools/operator_table` generates the files in `tables/` from the runtimes. `Kernel` looks a target up in it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Literal

from onnx import TensorProto, defs

from gqa_fuser.runtime.releases import Version, parse_version

Effect = Literal["error", "wrong", "cudnn"]  # the node raises; it gives other values; it raises unless cuDNN is there

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
ANY = "*"  # in place of a list of types
LIMITS = "limits"  # the name of the file that has the limits of all providers
_LAST_OPSET = 1000


@dataclass(frozen=True)
class Use:
    """An operator as a node uses it: all that decides whether a kernel takes that node."""

    op: str  # after its domain, unless that is the standard one
    opset: int  # the model's standard opset
    dtype: int  # the type that it computes in
    # The types of the inputs and outputs that are known, by slot: i0, i1, o0 and so on.
    slots: Mapping[str, int] = field(default_factory=dict)
    attributes: Mapping[str, object] = field(default_factory=dict)  # text as str

    def widened(self) -> Use:
        """The same node with float32 in place of float16."""
        wide: dict[int, int] = {TensorProto.FLOAT16: TensorProto.FLOAT}
        slots = {slot: wide.get(dtype, dtype) for slot, dtype in self.slots.items()}
        return replace(self, dtype=wide.get(self.dtype, self.dtype), slots=slots)


def computing_type(types: Iterable[int]) -> int:
    """The first float type among a node's input and output types, or else its first type."""
    known = [dtype for dtype in types if dtype]
    return next((dtype for dtype in known if dtype in FLOATS), known[0] if known else TensorProto.UNDEFINED)


def type_name(dtype: int) -> str:
    return str(TensorProto.DataType.Name(dtype)).lower()


@dataclass(frozen=True)
class _Releases:
    first: Version
    last: Version

    @staticmethod
    def parse(text: str) -> _Releases:
        first, _, last = text.partition("-")
        return _Releases(parse_version(first), parse_version(last or first))

    def __contains__(self, release: Version) -> bool:
        return self.first <= release <= self.last


@dataclass(frozen=True)
class _Constraint:
    """The types that a kernel takes in some slots. The first of the slots that a node fills decides."""

    slots: tuple[str, ...]
    types: frozenset[str]

    @staticmethod
    def parse(text: str) -> _Constraint:
        slots, types = text.split("=")
        return _Constraint(tuple(slots.split(",")), frozenset(types.split(",")))

    def allows(self, dtype: int | None) -> bool:
        return not dtype or ANY in self.types or type_name(dtype) in self.types

    def holds(self, use: Use) -> bool:
        return self.allows(next((use.slots[slot] for slot in self.slots if slot in use.slots), None))


@dataclass(frozen=True)
class _Registration:
    """One line of a provider's file."""

    opsets: range
    releases: _Releases
    constraints: tuple[_Constraint, ...]  # that of the type in which the operator computes is first

    @staticmethod
    def parse(opsets: str, releases: str, *constraints: str) -> _Registration:
        first, _, last = opsets.partition("-")
        span = range(int(first), int(last or _LAST_OPSET) + 1)
        return _Registration(span, _Releases.parse(releases), tuple(map(_Constraint.parse, constraints)))

    def takes(self, use: Use, release: Version) -> bool:
        if use.opset not in self.opsets or release not in self.releases:
            return False
        if use.slots:
            return all(constraint.holds(use) for constraint in self.constraints)
        return self.constraints[0].allows(use.dtype)


@dataclass(frozen=True)
class Limit:
    """Nodes that a provider loads a kernel for, and then does not compute."""

    releases: _Releases
    effect: Effect
    conditions: Mapping[str, str]  # on the node's attributes, and on its type as `type`

    def holds(self, use: Use, release: Version) -> bool:
        given = {**use.attributes, "type": type_name(use.dtype)}
        is_met = all(str(given.get(name, 0)) in values.split(",") for name, values in self.conditions.items())
        return is_met and release in self.releases


class Provider:
    """One provider's part of the table. A release that was not surveyed is taken to be like the nearest that was."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lines: dict[str, list[list[str]]] = {}
        (_, surveyed), *lines = _lines_of(name)
        for op, *columns in lines:
            self._lines.setdefault(op, []).append(columns)
        self.operators = self._lines.keys()
        self._surveyed = _Releases.parse(surveyed)
        self._limits: dict[str, list[Limit]] = {}
        for provider, op, releases, effect, _, *conditions in _limit_lines():
            if provider == name:
                wanted = dict(condition.split("=") for condition in conditions)
                limit = Limit(_Releases.parse(releases), effect, wanted)  # type: ignore[arg-type]
                self._limits.setdefault(op, []).append(limit)
        self._registrations = functools.cache(self._parse)

    def _parse(self, op: str) -> list[_Registration]:
        return [_Registration.parse(*columns) for columns in self._lines.get(op, ())]

    def _nearest(self, release: Version | None) -> Version:
        return min(max(release or self._surveyed.last, self._surveyed.first), self._surveyed.last)

    def has_kernel(self, use: Use, release: Version | None) -> bool:
        """None is the newest release."""
        nearest = self._nearest(release)
        return any(each.takes(use, nearest) for each in self._registrations(use.op))

    def limits(self, use: Use, release: Version | None) -> list[Limit]:
        return [each for each in self._limits.get(use.op, ()) if each.holds(use, self._nearest(release))]


@dataclass(frozen=True)
class Placement:
    """What becomes of a node in a session."""

    provider: str | None  # the one that takes it. None if it is replaced by other nodes, or if none does
    faults: frozenset[Effect | Literal["no_kernel"]] = frozenset()

    @property
    def runs(self) -> bool:
        return self.faults <= {"cudnn"}


def place(use: Use, providers: Sequence[str], release: Version | None) -> Placement:
    """Place a node as onnxruntime does. The last of the providers is the CPU's, in one of its builds."""
    # If none takes a float16 node, it is put between casts and goes to the CPU.
    for name, each in [*((name, use) for name in providers), (providers[-1], use.widened())]:
        if provider(name).has_kernel(each, release):
            limits = (limit for form in (use, each) for limit in provider(name).limits(form, release))
            return Placement(name, frozenset(limit.effect for limit in limits))
    return Placement(None) if _is_replaced(use) else Placement(None, frozenset({"no_kernel"}))


def _is_replaced(use: Use) -> bool:
    """True if the node is removed, or ONNX defines it by others that run in its place. Few of those take bfloat16."""
    if use.op in ("Constant", "CastLike", "Dropout"):
        return True
    if use.dtype == TensorProto.BFLOAT16 or not defs.has(use.op, use.opset):
        return False
    schema = defs.get_schema(use.op, use.opset)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@functools.cache
def provider(name: str) -> Provider:
    return Provider(name)


def is_listed(op: str) -> bool:
    """False for an operator that no provider has in any release, such as a custom one. Nothing is known of those."""
    return any(op in provider(name).operators for name in ("cpu", "cuda"))


@functools.cache
def has_limits(op: str) -> bool:
    """True if more than its types may decide whether a node of the operator runs."""
    return any(op == limited for _, limited, *_ in _limit_lines())


@functools.cache
def _limit_lines() -> list[list[str]]:
    return list(_lines_of(LIMITS))


def _lines_of(name: str) -> Iterator[list[str]]:
    text = (resources.files(__package__) / "tables" / f"{name}.txt").read_text(encoding="utf-8")
    return (line.split() for line in text.splitlines() if line and not line.startswith("#"))
