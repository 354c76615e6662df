"""Records of earlier formats, as the JSON of the current one.

Format 1 kept the model's part in the metadata, each layer's form and traits in its node's doc string, and each guard's
code in its node's name. Tools strip any of the three, so each is read without the others. Format 2 had no caller.
"""

from __future__ import annotations

import json
import re
from typing import Any

from onnx import NodeProto

from gqa_fuser.graph.assertion import assertions_before, open_assertions
from gqa_fuser.graph.index import Index, Node
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.runtime.fused_nodes import gqa_nodes
from gqa_fuser.runtime.gqa import Gqa

_STAMP = "gqa-fuser form: "
_GUARD_NAME = re.compile(r"gqa-fuser guard \[(\w+)\]")
_TRAITS = {
    "window for onnxruntime before 1.24": "old_window",
    "the original's window counts padding": "window_counts_padding",
    "the original's positions count padding": "positions_count_padding",
    "the original's positions skip padding": "positions_skip_padding",
    "the past inputs are only room to write in": "no_past",
}
_WORDS = {"True": "true", "False": "false", "None": "null", "any": '"any"', "right": '"right"'}
_WITHOUT_GUARD = ("batch_chunk", "cache_history", "growing_cache")
_SPARE_SLOTS = "attention_mask must cover the past too, or else the cache is taken for a shared buffer"
_NO_METADATA: dict[str, Any] = {
    "target": None,
    "oldest_onnxruntime": None,
    "newest_onnxruntime": None,
    "max_positions": None,
    "shared_buffer": False,
    "restrictions": [],
}


def from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """The record in the current format. Format 2 has no short masks, so the original is taken to broadcast a column."""
    layers = []
    for layer in content["layers"]:
        form = layer["form"]
        is_compact = form is not None and form["padding"] != "any" and "ignores_mask" not in layer["traits"]
        form = form and form | {"compact_cache": is_compact}
        takes_one_token = form is not None and form.get("borrowed") and not form.get("verbatim")
        # "final" marked both a layer with adapters, which its nodes show, and a KV reader for only the last token.
        traits = [each for each in layer["traits"] if each != "final"]
        traits += ["one_token"] if takes_one_token and "final" in layer["traits"] else []
        layers.append(layer | {"form": form, "traits": [*traits, "broadcasts_mask"]})
    spare_slots = {"code": "spare_slots", "message": _SPARE_SLOTS, "enforced": False}
    is_missing = content["shared_buffer"] and all(each["code"] != "spare_slots" for each in content["restrictions"])
    return content | {"layers": layers, "restrictions": content["restrictions"] + [spare_slots] * is_missing}


def from_format_1(metadata: dict[str, Any] | None, model: Model) -> dict[str, Any] | None:
    """The record in format 2, or None for a model that gqa-fuser did not write."""
    graphs = (model.proto.graph, *graphs_in(model.proto.graph.node))
    if metadata is None and not any(_is_stamped(node) for graph in graphs for node in graph.node):
        return None
    index = Index(model)
    open_assertions(index)
    nodes = gqa_nodes(index)
    stamped = [node for node in nodes if _is_stamped(node.proto)]
    content = metadata or _NO_METADATA
    layers = [_layer(node, content) for node in stamped or nodes]
    return content | {"roles": {}, "layers": layers}


def _is_stamped(node: NodeProto) -> bool:
    return node.op_type == "GroupQueryAttention" and str(node.doc_string).startswith(_STAMP)


def _layer(node: Node, metadata: dict[str, Any]) -> dict[str, Any]:
    text = str(node.proto.doc_string)
    if text.startswith(_STAMP):
        fields, *marks = text.removeprefix(_STAMP).split("; ")
        form = _form(fields)
        traits = [trait for mark, trait in _TRAITS.items() if mark in marks]
    else:
        form = None
        traits = _traits_from_metadata(node, metadata)
    return {
        "branch": node.scope.branch,
        "output": node.output.name,
        "form": form,
        "traits": traits,
        "guards": _guards(node, metadata),
    }


def _form(fields: str) -> dict[str, Any]:
    """Parses a form that is written as `name=value, name=value`."""
    form = {}
    for field in fields.split(", "):
        name, value = field.split("=")
        form[name] = json.loads(_WORDS.get(value, value))
    return form


def _traits_from_metadata(node: Node, metadata: dict[str, Any]) -> list[str]:
    gqa = Gqa.read(node)
    if gqa.local_window_size <= 0 or gqa.attention_bias:
        return []
    traits = []
    if metadata["newest_onnxruntime"]:  # nothing else gave a model an upper end
        traits.append("old_window")
    if any(each["code"] == "window_gap" for each in metadata["restrictions"]):
        traits.append("window_counts_padding")
    return traits


def _guards(node: Node, metadata: dict[str, Any]) -> list[str]:
    lengths = Gqa.read(node).seqlens_k
    assertions = assertions_before(lengths) if lengths else []
    named = [_GUARD_NAME.match(each.proto.name) for each in assertions]
    if assertions and all(named):
        return [match[1] for match in named if match]
    enforced = [each["code"] for each in metadata["restrictions"] if each["enforced"]]
    return [code for code in dict.fromkeys(enforced) if code not in _WITHOUT_GUARD]
