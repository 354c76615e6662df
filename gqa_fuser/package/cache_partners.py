"""Graphs that pass a cache to each other. Their forms have to agree, since a form says how the cache is laid out."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.tensor_info import TensorInfo
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.layouts.transformers_js import split_name
from gqa_fuser.report import FuseReport

_LOWEST_CACHE_RANK = 3

Kind = tuple[object, ...]


def family(path: Path) -> tuple[Path, str]:
    """Graphs are as a rule used with those of their own folder and precision."""
    return path.parent, split_name(path)[1]


@dataclass(frozen=True)
class Ends:
    """What a graph has to do with caches."""

    family: tuple[Path, str]
    presents: frozenset[str]  # the outputs that continue its own caches
    outputs: frozenset[str]  # those that could be a cache
    takes: Counter[Kind]  # its states, whatever their names
    gives: Counter[Kind]  # and those outputs
    closes_gaps: bool  # an earlier run has given it a compact cache
    is_merged: bool  # it has a branch for the prompt
    is_complete: bool  # it can take a whole generation
    can_start: bool  # it is not just for the later steps

    @staticmethod
    def of(facts: Facts, path: Path) -> Ends:
        signature = facts.signature
        states = [state for state in signature.states if state.kind not in (StateKind.CROSS, StateKind.RECURRENT)]
        shaped = [output for output in facts.index.main.outputs if len(facts[output].shape or ()) >= _LOWEST_CACHE_RANK]
        is_fixed = isinstance(signature.new, int) or isinstance(signature.past, int)
        fills_the_rest = all(state.output for state in signature.states)
        return Ends(
            family=family(path),
            presents=frozenset(state.output.name for state in states if state.output),
            outputs=frozenset(output.name for output in shaped if output is not signature.logits),
            takes=Counter(_kind(facts[state.input]) for state in signature.states),
            gives=Counter(_kind(facts[output]) for output in shaped if output is not signature.logits),
            closes_gaps=any(layer.form and layer.form.compact_cache for layer in facts.fused.layers.values()),
            is_merged=signature.branch is not None,
            is_complete=bool(states) and (signature.branch is not None or (fills_the_rest and not is_fixed)),
            can_start=not states or (fills_the_rest and signature.new != 1),
        )

    def fills(self, other: Ends) -> bool:
        """Whether the other graph goes on from a cache that this one gives: one of the same names, or of that kind."""
        if not other.presents or not (other.presents <= self.outputs or other.takes <= self.gives):
            return False
        if not self.presents:  # a prompt's graph
            return not other.is_merged
        return not self.is_complete and not other.is_complete


def _kind(info: TensorInfo) -> Kind:
    return info.dtype, *(size for size in info.shape or () if isinstance(size, int))


def fillers(name: str, ends: Mapping[str, Ends]) -> list[str]:
    """The graphs whose cache this one may be given: those of its family or, if it needs one and has none, any."""
    found = [other for other in sorted(ends) if other != name and ends[other].fills(ends[name])]
    found = [other for other in found if ends[other].can_start] or found
    own = [other for other in found if ends[other].family == ends[name].family]
    return own if own or ends[name].is_complete else found


def groups(ends: Mapping[str, Ends]) -> list[set[str]]:
    """Of two graphs or more."""
    found = {name: {name} for name in ends}
    for first, second in itertools.permutations(ends, 2):
        if ends[first].family == ends[second].family and ends[first].fills(ends[second]):
            joined = found[first] | found[second]
            found |= dict.fromkeys(joined, joined)
    return [group for name, group in found.items() if len(group) > 1 and name == min(group)]


def disagreements(ends: Mapping[str, Ends], reports: Mapping[str, FuseReport | None]) -> dict[str, str]:
    """Each rewritten graph that has to be left after all, and why.

    `reports` has each graph that was chosen, with None if it is not rewritten.
    """
    left: dict[str, str] = {}
    for group in groups(ends):
        for name, other in itertools.permutations(sorted(group), 2):
            report = reports.get(name)
            if report and not _agrees(report, other, ends, reports):
                left.setdefault(name, _reason(other, reports))
    # Across families, only what would be wrong: a cache with gaps that nothing has checked, in a graph that has none.
    final = {**reports, **dict.fromkeys(left)}
    for name, report in final.items():
        if report is None or True not in layouts_of(report):
            continue
        for other in fillers(name, ends):
            theirs = final.get(other)
            if not (suits(theirs, report) if theirs else ends[other].closes_gaps):
                left.setdefault(name, _reason(other, reports))
    return left


def suits(filler: FuseReport, later: FuseReport) -> bool:
    """Whether the filler's cache is what the later graph takes. One layer that raises on gaps is enough for that."""
    rejects_gaps = any(layer.form and layer.form.padding == "right" for layer in filler.layers)
    return rejects_gaps or layouts_of(filler) == layouts_of(later)


def _agrees(report: FuseReport, other: str, ends: Mapping[str, Ends], reports: Mapping[str, FuseReport | None]) -> bool:
    if other not in reports:  # the user has left it out. A cache that is not compact is as the original's
        has_other_types = any(step.name in ("precision", "kv_cache") for step in report.passes)
        return (True in layouts_of(report)) == ends[other].closes_gaps and not has_other_types
    theirs = reports[other]
    return theirs is not None and layouts_of(theirs) == layouts_of(report)


def layouts_of(report: FuseReport) -> list[bool | None]:
    """Whether each layer has a compact cache. None for one that is left."""
    own = [layer for layer in report.layers if not layer.refusal or layer.refusal.code != Code.CROSS_ATTENTION]
    return [layer.form.compact_cache if layer.form else None for layer in own]


def _reason(other: str, reports: Mapping[str, FuseReport | None]) -> str:
    if other not in reports:
        return (
            f"it shares its cache with {other}, which --only leaves out. Choose both, or keep the padding that it has"
        )
    return f"it shares its cache with {other}, which cannot be given the same form"


def as_left(report: FuseReport, reason: str) -> FuseReport:
    refuse = Refuse(Code.CACHE_PARTNER, reason)
    layers = []
    for layer in report.layers:
        refusal = layer.refusal or refuse.at(layer.node)
        layers.append(replace(layer, status="refused", form=None, notes=(), error=None, refusal=refusal))
    return replace(
        report,
        layers=tuple(layers),
        nodes_after=None,
        oldest_onnxruntime=None,
        newest_onnxruntime=None,
        max_positions=None,
        shared_buffer=False,
        restrictions=(),
        max_error=None,
        verification=None,
        scenarios=(),
        dims=(),
        output=None,
    )
