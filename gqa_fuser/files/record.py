"""The record: a model's annotations as one versioned JSON value in its metadata.

It is read once, when the model is loaded, and written once, when the model is saved.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from gqa_fuser._version import __version__
from gqa_fuser.errors import InputError
from gqa_fuser.files import migration
from gqa_fuser.graph.fusion import NAMESPACE, FusedLayer, Fusion, InputRole, Shim, Trait
from gqa_fuser.graph.model import Model
from gqa_fuser.report import Form, Restriction

FORMAT = 3


def has_record(proto: onnx.ModelProto) -> bool:
    return _entry(proto) is not None


def read_record(model: Model) -> Model:
    """The model, annotated as its record says. Raises rather than guess, since a window's meaning depends on it."""
    entry = _entry(model.proto)
    try:
        content = None if entry is None else json.loads(entry.value)
        if content is None or content["format"] == 1:
            content = migration.from_format_1(content, model)
        elif content["format"] > FORMAT:
            raise InputError(
                f"The model was fused by a later gqa-fuser: its record has format {content['format']}, and this "
                f"release reads up to {FORMAT}. Upgrade gqa-fuser."
            )
        if content is None:
            return model
        fusion = _fusion(content if content.get("format") == FORMAT else migration.from_format_2(content))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The model's metadata entry '{NAMESPACE}' is damaged ({type(error).__name__}: {error}). Fuse the original "
            "again."
        ) from error
    return replace(model, fusion=fusion, fusion_in_metadata=fusion)


def with_record(model: Model) -> Model:
    """The model with its annotations in its metadata. If no pass has changed them, the stored record stays as it is."""
    if model.fusion is model.fusion_in_metadata:
        return model
    model = replace(model.copy(), fusion_in_metadata=model.fusion)
    entry = _entry(model.proto) or model.proto.metadata_props.add(key=NAMESPACE)
    if model.fusion is None:
        model.proto.metadata_props.remove(entry)
    else:
        content = dataclasses.asdict(model.fusion)
        del content["input_ignores_positions"]
        entry.value = json.dumps({"format": FORMAT, "version": __version__, **content})
    return model


def _entry(proto: onnx.ModelProto) -> onnx.StringStringEntryProto | None:
    return next((entry for entry in proto.metadata_props if entry.key == NAMESPACE), None)


def _fusion(content: Mapping[str, Any]) -> Fusion:
    return Fusion(
        target=content["target"],
        oldest_onnxruntime=content["oldest_onnxruntime"],
        newest_onnxruntime=content["newest_onnxruntime"],
        max_positions=content["max_positions"] and int(content["max_positions"]),
        shared_buffer=bool(content["shared_buffer"]),
        restrictions=tuple(_restriction(entry) for entry in content["restrictions"]),
        roles={name: str(role) for name, role in content["roles"].items()},
        layers=tuple(_layer(entry) for entry in content["layers"]),
        inputs={name: InputRole(**entry) for name, entry in content.get("inputs", {}).items()},
        moves=int(content.get("moves", 0)),
        skips=int(content.get("skips", 0)),
        selections=int(content.get("selections", 0)),
        lean=bool(content.get("lean")),
        caller=content.get("caller"),
        angle_change=content.get("angle_change") and int(content["angle_change"]),
        shims=tuple(Shim(**entry | {"branch": tuple(entry["branch"])}) for entry in content.get("shims", ())),
        counts_mask=bool(content.get("counts_mask")),
        short_masks=Trait(content["short_masks"]) if content.get("short_masks") else None,
        ir_version=content.get("ir_version") and int(content["ir_version"]),
    )


def _restriction(entry: Mapping[str, Any]) -> Restriction:
    return Restriction(str(entry["code"]), str(entry["message"]), bool(entry["enforced"]))


def _layer(entry: Mapping[str, Any]) -> FusedLayer:
    return FusedLayer(
        branch=tuple(map(str, entry["branch"])),
        output=str(entry["output"]),
        form=Form(**entry["form"]) if entry["form"] else None,
        traits=tuple(map(Trait, entry["traits"])),
        guards=tuple(map(str, entry["guards"])),
    )
