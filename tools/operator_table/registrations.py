"""Turn a provider's kernel registry into lines of the table, which need no schema to be read."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from gqa_fuser.runtime.operators import ANY

DOMAINS = {"": "", "ai.onnx": "", "com.microsoft": "com.microsoft."}
OLDEST_OPSET = 7  # onnxruntime loads no older model
UNBOUNDED = 2**31 - 1  # the end of a kernel's range if its operator had no later version when it was written


class Entry(NamedTuple):
    """A kernel, for one version of its operator and one type that it computes in."""

    op: str
    since: int
    slots: str
    type: str
    others: tuple  # its other constraints, as the table has them


class Schemas:
    def __init__(self, listed):
        self._versions = defaultdict(dict)
        for schema in listed:
            if schema["domain"] in DOMAINS:
                self._versions[DOMAINS[schema["domain"]] + schema["name"]][schema["since"]] = schema

    def versions(self, op):
        return self._versions[op]

    def last_opset(self, op, since):
        """The last opset in which the operator has that version, or None if it has no later one."""
        return min((each - 1 for each in self._versions[op] if each > since), default=None)


def formals(schema):
    """Each input and output by its slot."""
    return {f"{side[0]}{at}": each for side in ("inputs", "outputs") for at, each in enumerate(schema[side])}


def deciding_slots(schema, constraint):
    """The slots that a constraint names, up to the first that every node fills."""
    slots = []
    for slot, formal in formals(schema).items():
        if constraint in (formal["kind"], formal["name"]):
            slots.append(slot)
            if not formal["optional"]:
                break
    return ",".join(slots)


def computing_slots(schema):
    """Those of the first input or output that may be a float, or else of the first."""
    listed = list(formals(schema).values())
    floats = [each for each in listed if "tensor(float)" in each["types"]]
    return deciding_slots(schema, (floats or listed)[0]["kind"])


def tensor_types(types):
    return sorted({each[len("tensor(") : -1] for each in types if each.startswith("tensor(")})


def entries(kernels, schemas):
    for domain, name, first, last, constraints in kernels:
        op = DOMAINS.get(domain, domain) + name
        for since, schema in schemas.versions(op).items():
            # As in onnxruntime, a kernel with an open range serves only the version that it was written for.
            if since != first and not first < since <= last < UNBOUNDED:
                continue
            by_slots = {deciding_slots(schema, name): tensor_types(types) for name, types in constraints.items()}
            by_slots.pop("", None)
            if not all(by_slots.values()):  # a kernel for sequences or maps
                continue
            main = computing_slots(schema)
            types = by_slots.pop(main, [ANY])
            others = tuple(f"{slots}={','.join(each)}" for slots, each in sorted(by_slots.items()))
            yield from (Entry(op, since, main, each, others) for each in types)


def spans(present, releases):
    """The runs of neighbouring `releases` that are `present`, as the table has them."""
    for is_present, run in itertools.groupby(releases, present.__contains__):
        if is_present:
            first, *later = run
            yield f"{first}-{later[-1]}" if later else first


def lines(by_release, schemas):
    """`by_release` has each release's entries, oldest first. Those that differ only in type or opset share a line."""
    present = defaultdict(set)
    for release, found in by_release.items():
        for entry in found:
            present[entry].add(release)
    types = defaultdict(set)
    for entry, releases in present.items():
        for span in spans(releases, by_release):
            types[entry._replace(type=""), span].add(entry.type)
    opsets = defaultdict(list)
    for (entry, span), names in sorted(types.items()):
        last = schemas.last_opset(entry.op, entry.since)
        if last is not None and last < OLDEST_OPSET:
            continue
        ranges = opsets[entry.op, span, f"{entry.slots}={','.join(sorted(names))}", *entry.others]
        first = ranges.pop()[0] if ranges and ranges[-1][1] == entry.since - 1 else entry.since
        ranges.append((first, last))
    rows = [(op, first, last or "", *rest) for (op, *rest), ranges in opsets.items() for first, last in ranges]
    for op, first, last, *rest in sorted(rows, key=lambda row: (*row[:2], *row[3:])):
        yield " ".join([op, f"{first}-{last}", *rest])
