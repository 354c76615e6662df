"""What a caller can ask for. The command's flags and the Olive pass's parameters are made from `Options`."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

Padding = Literal["any", "compact", "right"]
FolderLayout = Literal["genai", "transformers.js"]
Precision = Literal["fp16", "bf16", "int8", "int4"]
KvCache = Literal["int8", "int4", "float"]
Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done and the steps in all."""


@dataclass(frozen=True)
class OptionHelp:
    """How an option is offered."""

    help: str
    metavar: str | None = None
    flag: str | None = None  # if it is not the option's name
    inspects: bool = False  # whether `inspect` takes it too


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `fuse` and `inspect`. None leaves the choice to the target."""

    target: Annotated[
        str | None,
        OptionHelp(
            "The provider to write for: see `targets`. By default cpu, or a genai config's.", "NAME", inspects=True
        ),
    ] = None
    ort_version: Annotated[
        str | None, OptionHelp("The onnxruntime release that will run the model.", "X.Y", inspects=True)
    ] = None
    padding: Annotated[
        Padding | None,
        OptionHelp("any and compact take every mask, with a bias and without. right raises on others.", inspects=True),
    ] = None
    packed_qkv: Annotated[bool | None, OptionHelp("One projection for Q, K and V.", inspects=True)] = None
    do_rotary: Annotated[bool | None, OptionHelp("Rotary inside the node. Not with --padding any.", inspects=True)] = (
        None
    )
    max_positions: Annotated[int | None, OptionHelp("Rows of the rotary table.", "N", inspects=True)] = None
    pad_values: Annotated[
        bool | None, OptionHelp("Fuse layers whose values are narrower than their keys.", inspects=True)
    ] = None
    window_cache: Annotated[
        bool | None, OptionHelp("Sliding layers keep one window, in a buffer of fixed size.", inspects=True)
    ] = None
    graph_capture: Annotated[
        bool | None, OptionHelp("A graph that the provider can capture and replay. It has no guards.", inspects=True)
    ] = None
    shared_buffer: Annotated[
        bool, OptionHelp("Promise that the caller only appends, to buffers that past and present share.", inspects=True)
    ] = False
    precision: Annotated[
        Precision | None, OptionHelp("Lossy: half precision, or weights in 8 or 4 bits.", inspects=True)
    ] = None
    roles: Annotated[
        Mapping[str, str],
        OptionHelp("The role of an input that the graph does not show.", "INPUT=ROLE", flag="role", inspects=True),
    ] = field(default_factory=dict, hash=False)
    only: Annotated[
        tuple[str, ...], OptionHelp("In a folder, work on these graphs and copy the others.", "GLOB", inspects=True)
    ] = ()
    layout: Annotated[FolderLayout | None, OptionHelp("Write the folder that this consumer loads.")] = None
    last_token_logits: Annotated[bool, OptionHelp("Logits for each row's last unpadded token only.")] = False
    skip_padding: Annotated[bool, OptionHelp("Run all but attention on unpadded tokens only, for ragged batches.")] = (
        False
    )
    lean: Annotated[bool, OptionHelp("One operator for each RMS norm and activation, and no idle nodes.")] = True
    block_size: Annotated[int | None, OptionHelp("Weights that share a scale, in 8 or 4 bits. 32 by default.", "N")] = (
        None
    )
    exclude: Annotated[tuple[str, ...], OptionHelp("Do not quantize the nodes or weights of these names.", "GLOB")] = ()
    kv_cache: Annotated[KvCache | None, OptionHelp("Lossy: a cache in 8 or 4 bits. float undoes that.")] = None
    calibrate: Annotated[bool, OptionHelp("Run the model to choose the scales of 8 or 4 bits.")] = True
    calibration: Annotated[str | None, OptionHelp("Calibrate on this text, and not on the model's own.", "FILE")] = None
    guard: Annotated[bool, OptionHelp("Raise on inputs that the form would get wrong.")] = True
    verify: Annotated[bool, OptionHelp("Run what was rewritten against the original.")] = True
    dims: Annotated[bool, OptionHelp("Repair the declared dimensions.")] = True
    bos_token_id: Annotated[int | None, OptionHelp("For --layout genai, in place of the configs'.", "ID")] = None
    eos_token_id: Annotated[tuple[int, ...], OptionHelp("For --layout genai, in place of the configs'.", "ID")] = ()
    pad_token_id: Annotated[int | None, OptionHelp("For --layout genai, in place of the configs'.", "ID")] = None


@dataclass(frozen=True)
class OptionField:
    """One field of `Options`."""

    name: str
    type: Any
    default: Any
    about: OptionHelp

    @property
    def flag(self) -> str:
        return "--" + (self.about.flag or self.name).replace("_", "-")


def declared_options(options: type[Options] = Options) -> list[OptionField]:
    hints = typing.get_type_hints(options, include_extras=True)
    defaults = options()
    found = []
    for each in dataclasses.fields(options):
        kind, about = typing.get_args(hints[each.name])
        found.append(OptionField(each.name, kind, getattr(defaults, each.name), about))
    return found
