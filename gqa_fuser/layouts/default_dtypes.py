"""The dtype that transformers.js opens when a page names none. config.json has to name one that the folder has."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gqa_fuser.layouts.dtypes import BF16, DTYPES, FP32, Q8, split_name
from gqa_fuser.layouts.transformers_js import loaded_in_place_of
from gqa_fuser.report import Dtypes

_DTYPE = "dtype"
_DEVICES = "device_config"
_BROWSER = "wasm"  # a browser's device, unless the page chooses
_OTHER_DEVICES = ("webgpu", "cpu")  # the latter is Node's
# After the library's own default come those that need no float16, which not every GPU has.
_PREFERRED = [each.name for each in sorted(DTYPES, key=lambda each: each.floats != FP32.floats) if each is not BF16]

Section = dict[str, Any]
Choice = str | dict[str, str]  # one dtype, or one for each graph
Graphs = Mapping[str, Collection[str]]  # the dtypes of each graph, by its stem


def name_defaults(section: Section, files: Collection[str]) -> Dtypes | None:
    """Edit the section so that each device's default is among these model files. A default that is there stays."""
    graphs = _graphs(files)
    if not graphs:
        return None
    if not all(_loads(section.get(_DTYPE), graphs, device) for device in (_BROWSER, *_OTHER_DEVICES)):
        # The library counts its download's progress by this entry alone, so it is the one for a browser's default.
        section[_DTYPE] = _choice(graphs, _BROWSER)
        for device in _OTHER_DEVICES:
            if _choice(graphs, device) != section[_DTYPE]:
                _entries_of(section, device).setdefault(_DTYPE, _choice(graphs, device))
    for device, entries in _devices(section).items():
        if _DTYPE in entries and not _loads(entries[_DTYPE], graphs, device):
            entries[_DTYPE] = _choice(graphs, device)
    available = tuple(each.name for each in DTYPES if all(each.name in own for own in graphs.values()))
    return Dtypes(available, _defaults(section))


def forget_defaults(section: Section, files: Collection[str]) -> None:
    """Remove the defaults if they are those that these files would get, so that only a publisher's choice stays."""
    chosen = name_defaults({}, files)
    if chosen is None or _DTYPE not in section or _defaults(section) != chosen.defaults:
        return
    del section[_DTYPE]
    for device, entries in _devices(section).items():
        if device in _OTHER_DEVICES and entries.pop(_DTYPE, None) and not entries:
            del section[_DEVICES][device]
    if section.get(_DEVICES) == {}:
        del section[_DEVICES]


def _graphs(files: Collection[str]) -> Graphs:
    found: dict[str, set[str]] = {}
    for stem, dtype in map(split_name, files):
        if dtype.name in _PREFERRED:
            found.setdefault(stem, set()).add(dtype.name)
    return {stem: found[stem] for stem in sorted(found) if not loaded_in_place_of(stem, found)}


def _library_default(device: str) -> str:
    return Q8.name if device == _BROWSER else FP32.name


def _choice(graphs: Graphs, device: str) -> Choice:
    order = [_library_default(device), *_PREFERRED]
    shared = next((name for name in order if all(name in own for own in graphs.values())), None)
    return shared or {stem: next(name for name in order if name in own) for stem, own in graphs.items()}


def _loads(stated: object, graphs: Graphs, device: str) -> bool:
    """True if this is a dtype entry with which the device finds every graph."""
    if not isinstance(stated, str | dict):
        return False
    for stem, own in graphs.items():
        name = stated.get(stem) if isinstance(stated, dict) else stated
        if (name if name in _PREFERRED else _library_default(device)) not in own:
            return False
    return True


def _defaults(section: Section) -> dict[str, Choice]:
    devices = _devices(section)
    return {device: (section | devices.get(device, {}))[_DTYPE] for device in (_BROWSER, *_OTHER_DEVICES)}


def _devices(section: Section) -> dict[str, Section]:
    devices = section.get(_DEVICES)
    return {name: own for name, own in devices.items() if isinstance(own, dict)} if isinstance(devices, dict) else {}


def _entries_of(section: Section, device: str) -> Section:
    section[_DEVICES] = _devices(section)
    entries: Section = section[_DEVICES].setdefault(device, {})
    return entries
