"""What gqa-fuser writes on its nodes so that a later run, and a person reading an error, can tell what they are."""

from __future__ import annotations

from onnx import NodeProto

from gqa_fuser.graph.index import GUARD, Node

STAMP = "gqa-fuser form: "  # starts the doc string of each GroupQueryAttention node
OLD_WINDOW = "window for onnxruntime before 1.24"  # in that doc string, if local_window_size is one less


def window_of(node: NodeProto) -> int | None:
    """How many keys a token sees in a GroupQueryAttention node, its own included."""
    size = next((attribute.i for attribute in node.attribute if attribute.name == "local_window_size"), -1)
    return None if size <= 0 else size + (OLD_WINDOW in str(node.doc_string))


def guard_name(code: str, message: str) -> str:
    """onnxruntime quotes the name of a node that fails, so the name carries the message."""
    return f"{GUARD} [{code}]: {message}"


def guard_code(node: Node) -> str | None:
    return node.proto.name.partition("[")[2].partition("]")[0] if node.op == "Guard" else None
