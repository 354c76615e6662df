"""Who calls the model. A form is allowed only if each thing that its caller may do is exact or raises."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gqa_fuser.errors import UsageError
from gqa_fuser.options import Options


class NeedsDynamicShapes(UsageError):
    """The model or an option needs a size that is computed at run time, which a captured graph cannot replay."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"--graph-capture cannot be used: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class Caller:
    """What the code that runs a model may do with it."""

    name: str  # the name in the report and in the model's record
    # It may do whatever the input model served: broadcast positions, hide past tokens, crop, trim or join caches, or
    # bring a cache from the input model. Any other caller only appends to a cache that the fused model made.
    is_unknown: bool = False
    shares_buffers: bool = False  # past and present are one buffer, so a cache as long as the mask has room to spare
    counts_mask: bool = False  # zeros at the end of a row of its mask are spare room, and not new tokens
    reads_padding: bool = False  # it writes a 0 in the mask for padding, whatever the model makes of a 0
    devices: tuple[tuple[str, str], ...] = ()  # the targets that it chooses from at load, each with its pinned release
    keeps: tuple[str, ...] = ()  # the codes of the restrictions that it cannot run into
    unguarded: tuple[str, ...] = ()  # the codes of those that get no guard, since no use of it could make them matter

    def needs_guard(self, code: str) -> bool:
        return self.is_unknown or code not in self.unguarded

    @property
    def only_appends_in_place(self) -> bool:
        return self.shares_buffers and not self.is_unknown


_APPENDING = ("spare_slots", "cache_lengths", "cache_history", "later_slots", "window_buffer")

ANYONE = Caller("anyone", is_unknown=True)
SHARED_BUFFER = Caller("shared-buffer", shares_buffers=True, keeps=(*_APPENDING, "growing_cache"))
GENAI = Caller(
    "genai",
    shares_buffers=True,
    counts_mask=True,
    reads_padding=True,
    keeps=(
        *_APPENDING,
        *("binary_mask", "mask_width", "right_padding", "new_padding", "counted_mask", "max_positions"),
        *("batch_chunk", "graph_capture", "growing_cache", "prompt_positions", "token_inputs"),
    ),
    # genai makes these inputs itself. The other guards stay, for an odd prompt or an edited config.
    unguarded=("binary_mask", "mask_width", "cache_lengths", "positions", "max_positions"),
)
TRANSFORMERS_JS = Caller(
    "transformers.js",
    reads_padding=True,
    devices=(("cpu", "1.30"), ("webgpu", "1.31")),  # Node, and the browser, in transformers.js 4.3.2
    keeps=(*_APPENDING, "binary_mask", "mask_width", "token_inputs"),
)
_CONSUMERS = {"genai": GENAI, "transformers.js": TRANSFORMERS_JS}


def declared_caller(options: Options) -> Caller:
    """The caller that the options name. Graph capture replays a step on fixed buffers, so it implies shared ones."""
    if options.shared_buffer and options.layout == "transformers.js":
        raise UsageError("--shared-buffer cannot be used: transformers.js grows its cache. Leave it out.")
    if options.layout in _CONSUMERS:
        return _CONSUMERS[options.layout]
    return SHARED_BUFFER if options.shared_buffer or options.graph_capture else ANYONE


def or_anyone(consumer: Caller) -> Caller:
    """The consumer, widened to any caller. A plain session may load a folder whose config alone names the consumer."""
    return replace(consumer, is_unknown=True)
