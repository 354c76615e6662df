"""Graphs that pass a cache to each other, such as a prefill and a decode graph. Both must lay it out alike."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import StateKind
from gqa_fuser.analysis.tensor_info import HALVES, TensorInfo
from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.files.locate import export_folder, top_models
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Code
from gqa_fuser.ir.settings import CacheSharing
from gqa_fuser.layouts.dtypes import split_name
from gqa_fuser.report import FuseReport

_LOWEST_CACHE_RANK = 3

Kind = tuple[object, ...]  # a tensor's type and its fixed sizes


def _family(path: Path) -> tuple[Path, str]:
    """A graph's folder and the precision in its name. Graphs are as a rule used with those of their own family."""
    return path.parent, split_name(path)[1].suffix


class HalfPorts(NamedTuple):
    """How many of the caches that a graph takes, and of those that it gives, are in half precision."""

    takes: int
    gives: int


@dataclass(frozen=True)
class CachePorts:
    """The caches that a graph takes, and the outputs that another graph could take as its caches."""

    family: tuple[Path, str]
    pasts: frozenset[str]  # the inputs of all its states
    presents: frozenset[str]  # the outputs that continue its own caches
    outputs: frozenset[str]  # the outputs that could be a cache
    takes: Counter[Kind]  # the kinds of its states
    gives: Counter[Kind]  # the kinds of `outputs`
    is_half: bool  # some of those are in half precision
    is_compact: bool  # an earlier run has given it a cache without padding
    is_merged: bool  # it has a branch for the prompt
    is_complete: bool  # it can take a whole generation
    can_start: bool  # it is not just for the later steps

    @staticmethod
    def of(facts: Facts) -> CachePorts:
        signature = facts.signature
        states = [state for state in signature.states if state.kind not in (StateKind.CROSS, StateKind.RECURRENT)]
        shaped = [output for output in facts.index.main.outputs if len(facts[output].shape or ()) >= _LOWEST_CACHE_RANK]
        is_fixed = isinstance(signature.new, int) or isinstance(signature.past, int)
        fills_the_rest = all(state.output for state in signature.states)
        return CachePorts(
            family=_family(facts.index.model.path or Path()),
            pasts=frozenset(state.input.name for state in signature.states),
            presents=frozenset(state.output.name for state in states if state.output),
            outputs=frozenset(output.name for output in shaped if output is not signature.logits),
            takes=Counter(_kind(facts[state.input]) for state in signature.states),
            gives=Counter(_kind(facts[output]) for output in shaped if output is not signature.logits),
            is_half=any(facts[output].dtype in HALVES for output in shaped if output is not signature.logits),
            is_compact=any(layer.form and layer.form.compact_cache for layer in facts.fused.layers.values()),
            is_merged=signature.branch is not None,
            is_complete=bool(states) and (signature.branch is not None or (fills_the_rest and not is_fixed)),
            can_start=not states or (fills_the_rest and signature.new != 1),
        )

    def fills(self, other: CachePorts) -> bool:
        """Whether the other graph goes on from a cache that this one gives: one of the same names, or of that kind."""
        if not other.presents or not (other.presents <= self.outputs or other.takes <= self.gives):
            return False
        if not self.presents:  # a prompt's graph
            return not other.is_merged
        return not self.is_complete and not other.is_complete

    def halves_in(self, model: Model) -> HalfPorts:
        """`model` is this graph in some precision."""
        graph = model.proto.graph
        inputs, outputs = (
            [value.name for value in values if value.type.tensor_type.elem_type in HALVES]
            for values in (graph.input, graph.output)
        )
        return HalfPorts(len(self.pasts.intersection(inputs)), len(self.outputs.intersection(outputs)))


def _kind(info: TensorInfo) -> Kind:
    return info.dtype, *(size for size in info.shape or () if isinstance(size, int))


def read_ports(paths: Mapping[str, Path]) -> dict[str, CachePorts]:
    """The ports of each graph that can be loaded. One that cannot be loaded passes no cache."""
    ports = {}
    for name, path in paths.items():
        with suppress(InputError):
            ports[name] = CachePorts.of(derive(load(path)))
    return ports


def fillers(name: str, ports: Mapping[str, CachePorts]) -> list[str]:
    """The graphs whose cache this one may be given: those of its family or, if it needs one and has none, any."""
    found = [other for other in sorted(ports) if other != name and ports[other].fills(ports[name])]
    found = [other for other in found if ports[other].can_start] or found
    own = [other for other in found if ports[other].family == ports[name].family]
    return own if own or ports[name].is_complete else found


def groups(ports: Mapping[str, CachePorts]) -> list[set[str]]:
    """The sets of two or more graphs of one family that are connected by the caches that they pass."""
    found = {name: {name} for name in ports}
    for first, second in itertools.permutations(ports, 2):
        if ports[first].family == ports[second].family and ports[first].fills(ports[second]):
            joined = found[first] | found[second]
            found |= dict.fromkeys(joined, joined)
    return [group for name, group in found.items() if len(group) > 1 and name == min(group)]


def sharing(name: str, ports: Mapping[str, CachePorts], chosen: Collection[str]) -> CacheSharing:
    """What half precision may do to the cache of a graph of a folder. A graph that is not `chosen` stays as it is."""
    partners = next((group - {name} for group in groups(ports) if name in group), set())
    if not partners:
        return CacheSharing.ALONE
    all_change = all(other in chosen or ports[other].is_half for other in partners)
    return CacheSharing.TOGETHER if all_change else CacheSharing.KEEPS_TYPE


def sharing_beside(path: Path | None, own: CachePorts) -> CacheSharing:
    """The same for a graph that is given alone. Nothing says that the user will convert a graph that lies beside it."""
    if path is None or own.is_merged or not (own.presents or own.outputs):
        return CacheSharing.ALONE
    return sharing(str(path), {**_ports_beside(path), str(path): own}, {str(path)})


def with_other_types(ports: Mapping[str, CachePorts], halves: Mapping[str, HalfPorts]) -> list[str]:
    """The graphs whose cache has become half, and has to stay float32 after all because a partner's did.

    `halves` has each graph that was written, in one precision. Any other has the types that it had.
    """
    again = []
    for group in groups(ports):
        own = {name: halves.get(name, HalfPorts(0, 0)) for name in group if name in halves or not ports[name].is_half}
        pairs = [(a, b) for a, b in itertools.permutations(own, 2) if ports[a].fills(ports[b])]
        if any(own[filler].gives != own[later].takes for filler, later in pairs):
            again += [name for name in sorted(own) if any(own[name]) and not ports[name].is_half]
    return again


def disagreements(ports: Mapping[str, CachePorts], reports: Mapping[str, FuseReport | None]) -> dict[str, str]:
    """Each rewritten graph of a folder that has to be left after all, with the reason.

    `reports` has each graph that was chosen, with None if it is not rewritten.
    """
    left: dict[str, str] = {}
    for group in groups(ports):
        for name, other in itertools.permutations(sorted(group), 2):
            if reports.get(name) and not _agrees(name, other, ports, reports):
                left.setdefault(name, _reason(other, reports))
    # Across families, leave only a graph with a compact cache that could be given one with gaps.
    final = {**reports, **dict.fromkeys(left)}
    for name, report in final.items():
        if report is None or True not in _compact_layers(report):
            continue
        for other in fillers(name, ports):
            theirs = final.get(other)
            if not (_suits(theirs, report) if theirs else ports[other].is_compact):
                left.setdefault(name, _reason(other, reports))
    return left


def _suits(filler: FuseReport, later: FuseReport) -> bool:
    """True if the later graph can take the filler's cache. A filler that raises on gaps in the mask always suits."""
    rejects_gaps = any(layer.form and layer.form.padding == "right" for layer in filler.layers)
    return rejects_gaps or _compact_layers(filler) == _compact_layers(later)


def _agrees(name: str, other: str, ports: Mapping[str, CachePorts], reports: Mapping[str, FuseReport | None]) -> bool:
    report = reports[name]
    assert report
    if other not in reports:  # --only leaves it out, so its cache stays as it is
        has_other_types = any(step.name == "kv_cache" for step in report.passes)
        return (True in _compact_layers(report)) == ports[other].is_compact and not has_other_types
    theirs = reports[other]
    if theirs is None:
        return False
    layers = _compact_layers(theirs), _compact_layers(report)
    # A graph that only gets a precision keeps its layout, so a partner that keeps its own may be fused.
    keep_their_layout = not (theirs.fused and report.fused) and not any(map(any, layers))
    return layers[0] == layers[1] or (keep_their_layout and not (ports[name].is_compact or ports[other].is_compact))


def _compact_layers(report: FuseReport) -> list[bool | None]:
    """Whether each self-attention layer has a compact cache, with None for a layer that is left."""
    own = [layer for layer in report.layers if not layer.refusal or layer.refusal.code != Code.CROSS_ATTENTION]
    return [layer.form.compact_cache if layer.form else None for layer in own]


def _reason(other: str, reports: Mapping[str, FuseReport | None]) -> str:
    if other not in reports:
        return (
            f"it shares its cache with {other}, which --only leaves out. Choose both, or keep the padding that it has"
        )
    return f"it shares its cache with {other}, which cannot be given the same form"


def conflict_with_neighbours(facts: Facts, report: FuseReport, is_unsafe: Callable[[Path], bool] | None) -> str | None:
    """Why a graph that is fused by itself has to be left: each graph beside it that could be its partner is unfit.

    A compact cache needs a partner that has one already, since nothing says that the user will fuse the other graph.
    On a target that gets And wrong, `is_unsafe` tells whether a partner would keep such a node.
    """
    path = facts.index.model.path
    own = CachePorts.of(facts)
    is_compact = True in _compact_layers(report) and facts.signature.mask is not None
    if path is None or not report.fused or own.is_complete or not (is_compact or is_unsafe or own.is_compact):
        return None
    ports = {**_ports_beside(path), str(path): own}
    changes_presents = own.is_compact or _drops_padding(report)
    later = [name for name in ports if changes_presents and str(path) in fillers(name, ports)]
    for names in filter(None, (fillers(str(path), ports), later)):
        shares = f"it shares its cache with {Path(names[0]).name}, which"
        if is_unsafe and all(is_unsafe(Path(name)) for name in names):
            return f"{shares} cannot be fused, and has an And that the target may get wrong"
        if all(ports[name].is_compact != is_compact for name in names):
            return f"{shares} lays it out in another way. Give the folder, so that both are fused together"
    return None


def _drops_padding(report: FuseReport) -> bool:
    """True if the presents of a padded prompt differ from the original's."""
    return any(layer.form and layer.form.compact_cache and layer.form.padding == "compact" for layer in report.layers)


def _ports_beside(path: Path) -> dict[str, CachePorts]:
    try:
        others = [
            other for other in top_models(export_folder(path)) if os.path.exists(other) and not other.samefile(path)
        ]
    except OSError:  # a folder may let a file be opened, and not be listed
        return {}
    return read_ports({str(other): other for other in others})


def require_unfused_together(unfused: Sequence[str], kept: Sequence[str], ports: Mapping[str, CachePorts]) -> None:
    """Unfusing gives a compact cache the export's layout again, which a partner that stays fused would misread."""
    for name, other in itertools.product(unfused, kept):
        are_partners = name in fillers(other, ports) or other in fillers(name, ports)
        if are_partners and ports[name].is_compact:
            raise UsageError(
                f"{name} shares its cache with {other}, which would keep GroupQueryAttention and lay that cache out "
                "in another way. Unfuse both, or neither."
            )
