"""What gqa-fuser has done to a model, as far as the nodes alone do not show it.

Passes annotate a model with these values and read them from it. `files/record.py` stores them in the file's metadata.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from gqa_fuser.report import Form, Restriction

NAMESPACE = "gqa_fuser"  # the metadata key, the domain of our functions, and the prefix of new tensors


class Trait(StrEnum):
    """What a GroupQueryAttention node stands for, where that is not quite what it says."""

    OLD_WINDOW = auto()  # local_window_size is one less, for onnxruntime before 1.24
    WINDOW_COUNTS_PADDING = auto()  # the original's window counts padding, and the kernel's does not
    POSITIONS_COUNT_PADDING = auto()  # the original's positions count padding, and do_rotary's do not
    POSITIONS_SKIP_PADDING = auto()  # the original's positions skip padding, and do_rotary's do not
    NO_PAST = auto()  # the past inputs are only room to write in, in the no-cache branch of a merged decoder
    STATIC = auto()  # its present is as long as its past
    SHOWS_ZEROS = auto()  # a 0 in the model's mask does not hide a token from it
    IGNORES_MASK = auto()  # it is a causal layer that the model's mask does not reach
    COMPACT = auto()  # it is right only if each row's unpadded tokens are moved to its front
    PACKED = auto()  # it gets its tokens compacted by the moves that unpack them
    ONE_TOKEN = auto()  # it reads another layer's cache, for each row's last token only
    # What the original gave a token that sees no key, where its opset allows either and no node is left to show it.
    CLEARS_BLIND = auto()  # zeros, as the standard Attention operator does
    AVERAGES_BLIND = auto()  # the mean of the values, as a Softmax does
    COUNTS_MASK = auto()  # the original read only each row's sum off the mask, and kept each row's cache compact
    BROADCASTS_MASK = auto()  # the original took a mask of one column after a past
    EXTENDS_MASK = auto()  # the original took other masks that do not cover the past
    RESTORES_CACHE = auto()  # the model's past and present have the original's layout, and the node's have another


SHORT_MASKS = (Trait.EXTENDS_MASK, Trait.BROADCASTS_MASK)  # the first of these covers the second


@dataclass(frozen=True)
class FusedLayer:
    """One GroupQueryAttention node that gqa-fuser wrote."""

    branch: tuple[str, ...]  # the attributes of the If nodes that the node is in
    output: str  # the name of the node's first output
    form: Form | None  # None if a model with record format 1 has lost it
    traits: tuple[Trait, ...]
    guards: tuple[str, ...]  # the codes of the guards that its seqlens_k passes, in order


@dataclass(frozen=True)
class InputRole:
    """What an input of the original was for."""

    role: str
    scored: bool  # its values reach the attention scores
    kind: str | None = None  # only a state has these last three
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
class Fusion:
    """The annotations of a whole model. It has no layers if only other passes have changed the model."""

    target: str | None = None
    oldest_onnxruntime: str | None = None
    newest_onnxruntime: str | None = None
    max_positions: int | None = None
    shared_buffer: bool = False
    restrictions: tuple[Restriction, ...] = ()
    roles: dict[str, str] = field(default_factory=dict)  # the roles that the user stated, by the input's name
    layers: tuple[FusedLayer, ...] = ()  # in the order of the graph
    inputs: dict[str, InputRole] = field(default_factory=dict)  # by name, if the new nodes may hide what each is for
    moves: int = 0  # the number of Gather nodes that compact the tokens, or put them back
    skips: int = 0  # the number of nodes that drop the padding, put it back, or keep it from a layer
    selections: int = 0  # the number of nodes that select each row's last token
    lean: bool = False  # whether some run wrote operators for norms or activations
    caller: str | None = None
    angle_change: int | None = None  # the length past which the rotary has other angles, if a guard goes by it
    shims: tuple[Shim, ...] = ()  # they are taken out before the model is read
    counts_mask: bool = False  # it was unfused, and its shims read the mask as the operator did
    short_masks: Trait | None = None  # it was unfused, and its original took those masks, on which it now raises
    # The model that this run was given ignored the position ids, which this one reads again. It is not stored.
    input_ignores_positions: bool = False
    ir_version: int | None = None  # the original's, if it was raised so that an older release rejects the model

    @property
    def forms(self) -> list[Form]:
        return [layer.form for layer in self.layers if layer.form]

    @property
    def is_counted(self) -> bool:
        return any(form.counted for form in self.forms)

    @property
    def static_shapes(self) -> bool:
        return any(form.static_shapes for form in self.forms)

    def has(self, trait: Trait) -> bool:
        """True if some layer has the trait."""
        return any(trait in layer.traits for layer in self.layers)

    def restricts(self, code: str) -> bool:
        """True if the model has the restriction with this code, whether or not a guard enforces it."""
        return any(each.code == code for each in self.restrictions)

    def renamed(self, names: Mapping[str, str]) -> Fusion:
        """The same annotations for a model whose tensors were renamed from the keys to the values."""

        def new(name: str) -> str:
            return names.get(name, name)

        return replace(
            self,
            roles={new(name): role for name, role in self.roles.items()},
            inputs={
                new(name): replace(each, output=each.output and new(each.output)) for name, each in self.inputs.items()
            },
            layers=tuple(replace(layer, output=new(layer.output)) for layer in self.layers),
            shims=tuple(replace(shim, source=new(shim.source), result=new(shim.result)) for shim in self.shims),
        )
