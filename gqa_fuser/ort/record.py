"""The record that a fused model carries in its metadata_props."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

import onnx

from gqa_fuser._version import __version__
from gqa_fuser.report import FuseReport, Restriction

KEY = "gqa_fuser"
FORMAT = 1


@dataclass(frozen=True)
class Record:
    restrictions: tuple[Restriction, ...]
    shared_buffer: bool


def write(model: onnx.ModelProto, report: FuseReport) -> None:
    record = {
        "format": FORMAT,
        "version": __version__,
        "target": report.target,
        "oldest_onnxruntime": report.oldest_onnxruntime,
        "newest_onnxruntime": report.newest_onnxruntime,
        "max_positions": report.max_positions,
        "shared_buffer": report.shared_buffer,
        "restrictions": [dataclasses.asdict(each) for each in report.restrictions],
    }
    entry = next((entry for entry in model.metadata_props if entry.key == KEY), None) or model.metadata_props.add()
    entry.key, entry.value = KEY, json.dumps(record)


def read(model: onnx.ModelProto) -> Record | None:
    """None for a model that gqa-fuser did not write, or whose record is unreadable."""
    try:
        record = json.loads(next(entry.value for entry in model.metadata_props if entry.key == KEY))
        restrictions = [Restriction(r["code"], r["message"], r["enforced"]) for r in record["restrictions"]]
        return Record(tuple(restrictions), bool(record["shared_buffer"]))
    except (StopIteration, ValueError, TypeError, KeyError, RecursionError):
        return None
