"""What gqa-fuser writes on its nodes so that a later run, and a person reading an error, can tell what they are."""

from __future__ import annotations

from onnx import NodeProto

from gqa_fuser.graph.index import GUARD, Node

STAMP = "gqa-fuser form: "  # starts the doc string of each GroupQueryAttention node
# What that doc string can end with.
OLD_WINDOW = "window for onnxruntime before 1.24"  # local_window_size is one less
WINDOW_COUNTS_PADDING = "the original's window counts padding"  # which the kernel's does not, with these lengths
COUNTS_SLOTS = "the original's positions count padding"  # and those of do_rotary do not
COUNTS_TOKENS = "the original's positions skip padding"  # and those of do_rotary do not
NO_PAST = "the past inputs are only room to write in"  # in the no-cache branch of a merged decoder


def is_marked(node: NodeProto, mark: str) -> bool:
    return mark in str(node.doc_string).split("; ")


def window_of(node: NodeProto) -> int | None:
    """How many keys a token sees in a GroupQueryAttention node, its own included."""
    size = next((attribute.i for attribute in node.attribute if attribute.name == "local_window_size"), -1)
    return None if size <= 0 else size + is_marked(node, OLD_WINDOW)


def guard_name(code: str, message: str) -> str:
    """onnxruntime quotes the name of a node that fails, so the name carries the message."""
    return f"{GUARD} [{code}]: {message}"


def guard_code(node: Node) -> str | None:
    return node.proto.name.partition("[")[2].partition("]")[0] if node.op == "Guard" else None
