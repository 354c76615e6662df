"""What a caller can ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Padding = Literal["any", "right"]
FolderLayout = Literal["genai", "transformers.js"]
Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done and the steps in all."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `fuse` and `inspect`. None leaves the choice to the target."""

    target: str = "cpu"
    """A name from `targets()`, or onnxruntime's name for the provider."""
    ort_version: str | None = None
    """The onnxruntime release that will run the model, such as "1.32"."""
    padding: Padding | None = None
    """"any" is exact for every mask. "right" is the model builder's form, and raises on other masks."""
    packed_qkv: bool | None = None
    """Compute Q, K and V with one projection."""
    do_rotary: bool | None = None
    """Rotate inside the operator. Needs right padding."""
    max_positions: int | None = None
    """The rows of the rotary table."""
    layout: FolderLayout | None = None
    """Write the folder that this consumer loads."""
    last_token_logits: bool = False
    """Compute logits for each row's last unpadded token only."""
    guard: bool = True
    """Add the nodes that raise on inputs which the fused model would get wrong."""
    verify: bool = True
    """Run each rewritten layer against the original one."""
    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    """Token ids for the genai layout, in place of those in the export's configs."""
