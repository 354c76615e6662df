"""The record that a fused model carries: one versioned JSON value in its metadata.

It holds everything that a later run needs and the graph does not say. Node names and doc strings are for people.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

import onnx

from gqa_fuser._version import __version__
from gqa_fuser.errors import InputError
from gqa_fuser.graph.assertion import assertions_before
from gqa_fuser.graph.index import Index, Node
from gqa_fuser.graph.ops import GQA
from gqa_fuser.report import Form, Restriction
from gqa_fuser.runtime import migration
from gqa_fuser.runtime.gqa import Gqa

KEY = "gqa_fuser"
FORMAT = 3


class Trait(StrEnum):
    """What a GroupQueryAttention node stands for, where that is not quite what it says."""

    OLD_WINDOW = auto()  # local_window_size is one less, for onnxruntime before 1.24
    WINDOW_COUNTS_PADDING = auto()  # the original's does, and the kernel's does not with these lengths
    POSITIONS_COUNT_PADDING = auto()  # the original's do, and those of do_rotary do not
    POSITIONS_SKIP_PADDING = auto()  # the original's do, and those of do_rotary do not
    NO_PAST = auto()  # the past inputs are only room to write in, in the no-cache branch of a merged decoder
    STATIC = auto()  # its present is as long as its past
    SHOWS_ZEROS = auto()  # a 0 in the model's mask does not hide a token from it
    IGNORES_MASK = auto()  # the same of a causal layer, which the mask does not reach
    COMPACT = auto()  # it is right only if each row's unpadded tokens are moved to its front
    FINAL = auto()  # the nodes around it belong to its form, and the original cannot be read back from them
    COUNTS_MASK = auto()  # the original read only each row's sum off the mask, and kept each row's cache compact
    BROADCASTS_MASK = auto()  # the original took a mask of one column after a past
    EXTENDS_MASK = auto()  # the original took other masks that do not cover the past
    RESTORES_CACHE = auto()  # the model's past and present have the original's layout, and the node's have another


@dataclass(frozen=True)
class LayerRecord:
    branch: tuple[str, ...]  # the attributes of the If nodes that the node is in
    output: str  # its first
    form: Form | None  # None if a model of format 1 has lost it
    traits: tuple[Trait, ...]
    guards: tuple[str, ...]  # the codes of those that its seqlens_k passes, in order


@dataclass(frozen=True)
class InputRecord:
    role: str
    scored: bool
    kind: str | None = None  # these three are a state's
    output: str | None = None
    time_axis: int | None = None


@dataclass(frozen=True)
class Shim:
    """Nodes that make `result` from `source`. Without them the model computes the same for an ordinary caller."""

    branch: tuple[str, ...]
    source: str
    result: str
    keeps_result: bool  # whether `result` is the name that the tensor had before


@dataclass(frozen=True)
class Record:
    target: str | None
    oldest_onnxruntime: str | None
    newest_onnxruntime: str | None
    max_positions: int | None
    shared_buffer: bool
    restrictions: tuple[Restriction, ...]
    roles: dict[str, str]  # those that the user stated, by the input's name
    layers: tuple[LayerRecord, ...]  # in the order of the graph
    inputs: dict[str, InputRecord] = field(default_factory=dict)  # by name, if the new nodes may hide what each is for
    moves: int = 0  # the Gather nodes that compact the tokens, or put them back
    skips: int = 0  # the nodes that drop the padding, put it back, or keep it from a layer
    lean: bool = False  # whether some run wrote operators for norms or activations
    caller: str | None = None
    angle_change: int | None = None  # the length past which the rotary has other angles, if a guard goes by it
    shims: tuple[Shim, ...] = ()  # they are taken out before the model is read
    counts_mask: bool = False  # it was unfused, and its shims read the mask as the operator did
    ir_version: int | None = None  # the original's, if it was raised so that an older release rejects the model

    @property
    def is_counted(self) -> bool:
        return any(layer.form and layer.form.counted for layer in self.layers)

    @property
    def captures(self) -> bool:
        return any(layer.form and layer.form.graph_capture for layer in self.layers)

    @property
    def is_final(self) -> bool:
        return any(Trait.FINAL in layer.traits for layer in self.layers)


class Recorded:
    """A model's record, if it has one, with each layer's entry matched to its node."""

    def __init__(self, index: Index) -> None:
        nodes = gqa_nodes(index)
        self.record = _read(index.model.proto, nodes)
        self.layers = _matched(self.record.layers, nodes) if self.record else {}
        self._nodes = nodes

    @cached_property
    def is_lost(self) -> bool:
        """Whether gqa-fuser wrote a node that could be misread without its entry, and the entry is gone."""
        return any(node not in self.layers and _is_ours(node) and _may_have_traits(node) for node in self._nodes)

    def has(self, node: Node, trait: Trait) -> bool:
        return node in self.layers and trait in self.layers[node].traits

    def keys_seen(self, node: Node) -> int | None:
        """The window of a GroupQueryAttention node, in the release that it was written for."""
        return Gqa.read(node).keys_seen(self.has(node, Trait.OLD_WINDOW))


def gqa_nodes(index: Index) -> list[Node]:
    """The model's GroupQueryAttention nodes, but for one in a function of ours, which tests the runtime's release."""
    nodes = [node for scope in index.main.walk() for node in scope.originals() if node.op == GQA]
    return [node for node in nodes if node.origin is None or node.origin.proto.domain != KEY]


def _is_ours(node: Node) -> bool:
    """Without guards, only the name of a tensor is left to show it."""
    lengths = Gqa.read(node).seqlens_k
    return lengths is not None and (bool(assertions_before(lengths)) or lengths.name.startswith(KEY))


def _may_have_traits(node: Node) -> bool:
    gqa = Gqa.read(node)
    return gqa.local_window_size > 0 or bool(gqa.do_rotary) or bool(node.scope.branch)


def write(model: onnx.ModelProto, record: Record) -> None:
    _store(model, {"format": FORMAT, "version": __version__, **dataclasses.asdict(record)})


def has_trait(model: onnx.ModelProto, trait: Trait) -> bool:
    """Of a record that `write` wrote."""
    return any(trait in layer["traits"] for layer in (_content(model) or {}).get("layers", ()))


def field_of(model: onnx.ModelProto, name: str) -> Any:
    """Of a record that has been read. None if it has no such field."""
    return (_content(model) or {}).get(name)


def update(model: onnx.ModelProto, **fields: object) -> None:
    """Of a record that `write` wrote."""
    _store(model, _content(model) | fields)


def remove(model: onnx.ModelProto) -> None:
    entry = _entry(model)
    if entry is not None:
        model.metadata_props.remove(entry)


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """Follow a renaming of the model's tensors, in a record that `write` wrote."""
    content = _content(model)
    if content is None:
        return
    content["roles"] = {names.get(name, name): role for name, role in content["roles"].items()}
    content["inputs"] = {names.get(name, name): entry for name, entry in content.get("inputs", {}).items()}
    for entry in content["inputs"].values():
        entry["output"] = names.get(entry["output"], entry["output"])
    for layer in content["layers"]:
        layer["output"] = names.get(layer["output"], layer["output"])
    for shim in content.get("shims", ()):
        shim |= {end: names.get(shim[end], shim[end]) for end in ("source", "result")}
    _store(model, content)


def _store(model: onnx.ModelProto, content: dict[str, Any]) -> None:
    entry = _entry(model) or model.metadata_props.add(key=KEY)
    entry.value = json.dumps(content)


def _entry(model: onnx.ModelProto) -> onnx.StringStringEntryProto | None:
    return next((entry for entry in model.metadata_props if entry.key == KEY), None)


def _content(model: onnx.ModelProto) -> Any:
    entry = _entry(model)
    return None if entry is None else json.loads(entry.value)


def _read(model: onnx.ModelProto, nodes: Sequence[Node]) -> Record | None:
    """Raises rather than guess, since the record says which release a window is for."""
    try:
        content = _content(model)
        if content is None or content["format"] == 1:
            content = migration.from_format_1(content, nodes)
        elif content["format"] > FORMAT:
            raise InputError(
                f"The model was fused by a later gqa-fuser: its record has format {content['format']}, and this "
                f"release reads up to {FORMAT}. Upgrade gqa-fuser."
            )
        if content is not None and content.get("format") != FORMAT:
            content = migration.from_format_2(content)
        return None if content is None else _record(content)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The model's metadata entry '{KEY}' is damaged ({type(error).__name__}: {error}). Fuse the original again."
        ) from error


def _record(content: Mapping[str, Any]) -> Record:
    return Record(
        target=content["target"],
        oldest_onnxruntime=content["oldest_onnxruntime"],
        newest_onnxruntime=content["newest_onnxruntime"],
        max_positions=content["max_positions"] and int(content["max_positions"]),
        shared_buffer=bool(content["shared_buffer"]),
        restrictions=tuple(_restriction(entry) for entry in content["restrictions"]),
        roles={name: str(role) for name, role in content["roles"].items()},
        layers=tuple(_layer(entry) for entry in content["layers"]),
        inputs={name: InputRecord(**entry) for name, entry in content.get("inputs", {}).items()},
        moves=int(content.get("moves", 0)),
        skips=int(content.get("skips", 0)),
        lean=bool(content.get("lean")),
        caller=content.get("caller"),
        angle_change=content.get("angle_change") and int(content["angle_change"]),
        shims=tuple(Shim(**entry | {"branch": tuple(entry["branch"])}) for entry in content.get("shims", ())),
        counts_mask=bool(content.get("counts_mask")),
        ir_version=content.get("ir_version") and int(content["ir_version"]),
    )


def _restriction(entry: Mapping[str, Any]) -> Restriction:
    return Restriction(str(entry["code"]), str(entry["message"]), bool(entry["enforced"]))


def _layer(entry: Mapping[str, Any]) -> LayerRecord:
    return LayerRecord(
        branch=tuple(map(str, entry["branch"])),
        output=str(entry["output"]),
        form=Form(**entry["form"]) if entry["form"] else None,
        traits=tuple(map(Trait, entry["traits"])),
        guards=tuple(map(str, entry["guards"])),
    )


def _matched(layers: Sequence[LayerRecord], nodes: Sequence[Node]) -> dict[Node, LayerRecord]:
    """By the output's name or, if another tool has renamed the tensors, by order."""
    matched: dict[Node, LayerRecord] = {}
    for branch in {layer.branch for layer in layers}:
        entries = {layer.output: layer for layer in layers if layer.branch == branch}
        own = [node for node in nodes if node.scope.branch == branch]
        named = {node: entries[node.output.name] for node in own if node.output.name in entries}
        if len(named) < len(own) == len(entries):
            named = dict(zip(own, entries.values(), strict=True))
        matched |= named
    return matched
