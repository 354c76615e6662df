"""Choose the form of one layer. Pure: it reads a block and the settings, and changes nothing."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.block import AttentionBlock, Rotary
from gqa_fuser.errors import UsageError
from gqa_fuser.limits import MAX_POSITIONS
from gqa_fuser.lower.settings import DEFAULT_POSITIONS, Settings
from gqa_fuser.lower.targets import CPU, FEATURES
from gqa_fuser.marks import OLD_WINDOW, STAMP
from gqa_fuser.options import Padding
from gqa_fuser.refusals import Refuse
from gqa_fuser.report import Form
from gqa_fuser.versions import WINDOW_INCLUDES_SELF, Version

DTYPES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}
_LARGEST_CONFIGURED = MAX_POSITIONS // 4


@dataclass(frozen=True)
class Plan:
    block: AttentionBlock
    form: Form
    oldest: Version  # the range of releases in which the target runs it correctly
    newest: Version | None
    bound_source: str | None
    notes: tuple[str, ...]

    @property
    def compacts(self) -> bool:
        """Whether the lengths count the unpadded tokens, rather than the mask's width."""
        return self.form.padding == "right" and self.block.mask.padded

    @property
    def stamp(self) -> str:
        text = STAMP + ", ".join(f"{name}={value}" for name, value in dataclasses.asdict(self.form).items())
        return f"{text}; {OLD_WINDOW}" if self.newest else text

    @property
    def is_kept(self) -> bool:
        """Whether an earlier run wrote the layer in this very form."""
        return self.block.existing is not None and self.block.existing.proto.doc_string == self.stamp


def plan_layer(block: AttentionBlock, settings: Settings, configured_positions: int | None) -> Plan:
    """Raises Refuse if the target cannot compute the layer."""
    kernel, mask, notes = settings.kernel, block.mask, list[str]()
    if block.head_size % 8:
        raise Refuse("head_size", f"the head size is {block.head_size}")
    padding: Padding = "any" if mask.bias else settings.padding
    if padding != settings.padding:
        notes.append("padding is any: the layer's own bias needs the cache as it is, with its gaps")
    # A window goes into the bias as well, which makes the layer right under either meaning of local_window_size.
    bias = padding == "any" and bool(mask.padded or mask.window or mask.bias)
    window = None if bias and mask.window_skips_padding else mask.window
    needs = {"attention_bias": bias, "window": window, "softcap": block.softcap, "head_sink": block.sinks}
    features = ["operator", *(feature for feature, needed in needs.items() if needed)]
    for feature in features:
        if not kernel.can(feature):
            raise Refuse("target_feature", f"the layer needs {FEATURES[feature]}, and {kernel.why_not(feature)}")
    _require_dtype(block, settings)

    oldest, newest = kernel.since("operator"), None
    if window and not bias and kernel.version and kernel.version < WINDOW_INCLUDES_SELF:
        if window == 1:
            raise Refuse("target_feature", "a window of 1 cannot be written for onnxruntime before 1.24")
        window, newest = window - 1, (WINDOW_INCLUDES_SELF[0], WINDOW_INCLUDES_SELF[1] - 1)
    elif window and not bias:
        oldest = WINDOW_INCLUDES_SELF

    inside = node = False
    rows = source = None
    if rotary := block.rotary:
        partial = rotary.dims < block.head_size
        wanted = [
            "do_rotary",
            "do_rotary_padded",
            *["do_rotary_interleaved"] * rotary.interleaved,
            *["do_rotary_partial"] * partial,
        ]
        if settings.do_rotary and padding == "right":
            obstacle = _rotary_obstacle(block, rotary) or next(
                (kernel.why_not(f) for f in wanted if not kernel.can(f)), ""
            )
            notes += [f"rotary stays outside the node: {obstacle}"] if obstacle else []
            inside = not obstacle
        node = not inside and kernel.can("rotary_node_partial" if partial else "rotary_node")
        features += wanted if inside else []
        # On the CPU, the graph's own angles for each step are as fast as a table, and have no bound.
        if rotary.positions and (inside or settings.max_positions or rotary.rows or kernel.target is not CPU):
            rows, source = _bound(rotary, settings, configured_positions)
        elif settings.max_positions:
            notes.append(f"--max-positions does not apply, since no table can hold the angles: {rotary.varies}")
    elif block.rotary_left:
        notes.append("rotary stays as the original nodes: its form is not proven")
    if mask.bias:
        notes.append(f"the original mask is kept as attention_bias: {mask.bias.reason}")

    obstacle = _packing_obstacle(block) if settings.packed_qkv else ""
    notes += [f"Q, K and V are left apart: {obstacle}"] if obstacle else []
    packed = settings.packed_qkv and not obstacle
    chunks = bool(kernel.version) and kernel.can("query_seqlens") and block.has_past
    features += ["packed_qkv"] * packed + ["query_seqlens"] * chunks
    form = Form(padding, packed, inside, node, rows, window, bias, chunks, settings.guard)
    return Plan(block, form, max(oldest, *map(kernel.since, features)), newest, source, tuple(notes))


def _require_dtype(block: AttentionBlock, settings: Settings) -> None:
    name, kernel = DTYPES[block.dtype], settings.kernel
    # The CPU provider cannot run a bfloat16 model at all, so the default target stands for any provider then.
    if not kernel.can(name) and (name, kernel.target) != ("bfloat16", CPU):
        raise UsageError(
            f"The model's attention is {name}, and {kernel.target.name} has no known {name} kernel. Export it in "
            "float16 (optimum-cli export onnx --dtype fp16), or choose another --target."
        )


def _rotary_obstacle(block: AttentionBlock, rotary: Rotary) -> str:
    if block.head_size % 16 or rotary.dims % 16:
        return f"do_rotary needs multiples of 16, and {rotary.dims} of {block.head_size} channels turn"
    return "" if rotary.positions else f"no table can hold the angles ({rotary.varies})"


def _bound(rotary: Rotary, settings: Settings, configured: int | None) -> tuple[int, str]:
    if settings.max_positions and settings.max_positions <= (rotary.rows or settings.max_positions):
        return settings.max_positions, "--max-positions"
    if rotary.rows:
        return rotary.rows, "the graph's own table"
    if configured and configured <= _LARGEST_CONFIGURED:
        return configured + settings.spare_positions, "config.json"
    return (_LARGEST_CONFIGURED, "config.json, capped") if configured else (DEFAULT_POSITIONS, "the default")


def _packing_obstacle(block: AttentionBlock) -> str:
    projections = block.projections
    if len({operand.tensor for operand in block.operands}) == 1 or len({p.output for p in projections}) == 1:
        return ""
    if not projections:
        return "they are not plain projections with constant weights"
    if len({projection.input for projection in projections}) > 1:
        return "they are projections of different tensors"
    if len({projection.recipe for projection in projections}) > 1:
        return "their projections differ in quantization or in having a bias"
    return ""
