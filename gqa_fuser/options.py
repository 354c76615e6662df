"""What a caller can ask for. The command's flags and the Olive pass's parameters are made from `Options`."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal

Padding = Literal["any", "compact", "right"]
FolderLayout = Literal["genai", "transformers.js"]
Precision = Literal["fp16", "bf16", "int8", "int4", "w8a8", "all"]
KvCache = Literal["int8", "int4", "float"]
Progress = Callable[[str, int, int], None]
"""A callback that is given the name of a stage, the steps done and the steps in all."""


class Group(StrEnum):
    """The headings of --help, in their order."""

    EVERYDAY = "Everyday options"
    SPEED = "Speed and memory"
    QUANTIZATION = "Quantization"
    INPUT = "Reading the input"
    FORM = "Form of the attention node (the target chooses by default)"
    TOKEN_IDS = "Token ids for --layout genai (the configs give them by default)"
    STEPS = "Steps that can be left out"
    SCRIPTS = "Scripts and debugging"


@dataclass(frozen=True)
class OptionHelp:
    """How the command line and Olive present an option."""

    help: str
    group: Group
    metavar: str | None = None
    flag: str | None = None  # if it differs from the option's name
    inspects: bool = False  # whether `inspect` takes it too


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `fuse` and `inspect`. None leaves the choice to the target."""

    target: Annotated[
        str | None,
        OptionHelp(
            "The execution provider to write for: see `targets`. By default it is cpu, or a genai config's.",
            Group.EVERYDAY,
            "NAME",
            inspects=True,
        ),
    ] = None
    ort_version: Annotated[
        str | None,
        OptionHelp(
            "The onnxruntime release that will run the model. A newer one can allow a faster form.",
            Group.FORM,
            "X.Y",
            inspects=True,
        ),
    ] = None
    padding: Annotated[
        Padding | None,
        OptionHelp(
            "any and compact take every mask, with a bias and without. right raises on left padding.",
            Group.FORM,
            inspects=True,
        ),
    ] = None
    packed_qkv: Annotated[
        bool | None, OptionHelp("Compute Q, K and V with one projection.", Group.FORM, inspects=True)
    ] = None
    do_rotary: Annotated[
        bool | None,
        OptionHelp("Apply rotary inside the node. This rules out --padding any.", Group.FORM, inspects=True),
    ] = None
    max_positions: Annotated[
        int | None, OptionHelp("The number of rows in the rotary table.", Group.FORM, "N", inspects=True)
    ] = None
    pad_values: Annotated[
        bool | None, OptionHelp("Fuse layers whose values are narrower than their keys.", Group.FORM, inspects=True)
    ] = None
    window_cache: Annotated[
        bool | None,
        OptionHelp("Keep only one window in the cache of a sliding-window layer.", Group.SPEED, inspects=True),
    ] = None
    graph_capture: Annotated[
        bool | None,
        OptionHelp(
            "Write a graph that a GPU provider can capture and replay. It has no guards.", Group.SPEED, inspects=True
        ),
    ] = None
    shared_buffer: Annotated[
        bool,
        OptionHelp(
            "Promise that the caller only appends, to buffers that past and present share.", Group.SPEED, inspects=True
        ),
    ] = False
    precision: Annotated[
        Precision | None,
        OptionHelp("Convert to half precision, or quantize the weights. This is lossy.", Group.EVERYDAY, inspects=True),
    ] = None
    roles: Annotated[
        Mapping[str, str],
        OptionHelp(
            "State what an input is for, if the graph does not show it.",
            Group.INPUT,
            "INPUT=ROLE",
            flag="role",
            inspects=True,
        ),
    ] = field(default_factory=dict, hash=False)
    only: Annotated[
        tuple[str, ...],
        OptionHelp("In a folder, work on these graphs and copy the others.", Group.INPUT, "GLOB", inspects=True),
    ] = ()
    layout: Annotated[FolderLayout | None, OptionHelp("Write the folder that this library loads.", Group.EVERYDAY)] = (
        None
    )
    last_token_logits: Annotated[
        bool, OptionHelp("Compute logits only for each row's last unpadded token.", Group.EVERYDAY)
    ] = False
    skip_padding: Annotated[
        bool, OptionHelp("Run all but attention on unpadded tokens only, for ragged batches.", Group.SPEED)
    ] = False
    lean: Annotated[bool, OptionHelp("Also fuse RMS norms and activations, and remove idle nodes.", Group.STEPS)] = True
    bits: Annotated[
        float | None,
        OptionHelp(
            "Spend this many bits a weight, scales included, on 4 and 8 bits. It implies --precision int4.",
            Group.QUANTIZATION,
            "B",
        ),
    ] = None
    block_size: Annotated[
        int | None,
        OptionHelp("How many quantized weights share a scale. It is 32 by default.", Group.QUANTIZATION, "N"),
    ] = None
    exclude: Annotated[
        tuple[str, ...], OptionHelp("Leave the nodes or weights of these names in float.", Group.QUANTIZATION, "GLOB")
    ] = ()
    kv_cache: Annotated[
        KvCache | None, OptionHelp("Quantize the cache, which is lossy. float undoes that.", Group.QUANTIZATION)
    ] = None
    calibrate: Annotated[bool, OptionHelp("Run the model to choose the quantization scales.", Group.QUANTIZATION)] = (
        True
    )
    calibration: Annotated[
        str | None,
        OptionHelp("Calibrate on this text, or on the real inputs in this .npz.", Group.QUANTIZATION, "FILE"),
    ] = None
    guard: Annotated[
        bool, OptionHelp("Add nodes that raise on input that the fused model would get wrong.", Group.STEPS)
    ] = True
    verify: Annotated[bool, OptionHelp("Run what was rewritten against the original.", Group.STEPS)] = True
    dims: Annotated[bool, OptionHelp("Repair the declared dimensions.", Group.STEPS)] = True
    bos_token_id: Annotated[
        int | None, OptionHelp("The token that starts a sequence in genai.", Group.TOKEN_IDS, "ID")
    ] = None
    eos_token_id: Annotated[
        tuple[int, ...], OptionHelp("A token that ends a sequence in genai.", Group.TOKEN_IDS, "ID")
    ] = ()
    pad_token_id: Annotated[
        int | None, OptionHelp("The token that genai pads a batch with.", Group.TOKEN_IDS, "ID")
    ] = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.precision is None:
            object.__setattr__(self, "precision", "int4")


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
