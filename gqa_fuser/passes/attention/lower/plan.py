"""Choose the form of one layer. Pure: it reads a block and the settings, and changes nothing."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.limits import MAX_POSITIONS
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.options import Padding
from gqa_fuser.ort import marks
from gqa_fuser.ort.releases import OLDEST, WINDOW_INCLUDES_SELF, Version
from gqa_fuser.ort.targets import CPU, FEATURES
from gqa_fuser.passes.attention.block import AttentionBlock, Rotary
from gqa_fuser.passes.attention.settings import DEFAULT_POSITIONS, Kernel, Settings
from gqa_fuser.report import Form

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
        text = marks.STAMP + ", ".join(f"{name}={value}" for name, value in dataclasses.asdict(self.form).items())
        positions = self.form.do_rotary and self.block.rotary and self.block.rotary.positions
        applies = {
            marks.OLD_WINDOW: self.newest,
            marks.WINDOW_COUNTS_PADDING: self.compacts and self.block.mask.window_counts_padding,
            marks.COUNTS_SLOTS: self.compacts and positions == "slots",
            marks.COUNTS_TOKENS: not self.compacts and positions == "tokens",
            marks.NO_PAST: self.block.caches[0].buffer,
        }
        return "; ".join([text, *(mark for mark, needed in applies.items() if needed)])

    @property
    def is_kept(self) -> bool:
        """Whether an earlier run wrote the layer in this very form."""
        return self.block.existing is not None and self.block.existing.proto.doc_string == self.stamp


def plan_layer(block: AttentionBlock, settings: Settings, configured_positions: int | None) -> Plan:
    """Raises Refuse if the target cannot compute the layer."""
    kernel, mask, notes = settings.kernel, block.mask, list[str]()
    if block.head_size % 8:
        raise Refuse(Code.HEAD_SIZE, f"the head size is {block.head_size}")
    padding: Padding = "any" if mask.bias else settings.padding
    if padding != settings.padding:
        notes.append("padding is any: the layer's own bias needs the cache as it is, with its gaps")
    if mask.bias:
        notes.append(f"the original mask is kept as attention_bias: {mask.bias.reason}")
    # A window goes into the bias as well, which makes the layer right under either meaning of local_window_size.
    bias = padding == "any" and bool(mask.padded or mask.window or mask.bias)
    window = None if bias and mask.window_skips_padding else mask.window
    needs = {"attention_bias": bias, "window": window, "softcap": block.softcap, "head_sink": block.sinks}
    features = ["operator", *(feature for feature, needed in needs.items() if needed)]
    for feature in features:
        if not kernel.can(feature):
            raise Refuse(Code.TARGET_FEATURE, f"the layer needs {FEATURES[feature]}, and {kernel.why_not(feature)}")
    _require_dtype(block, settings)
    window, oldest, newest = _window(window, kernel) if window and not bias else (window, OLDEST, None)

    rotary = _plan_rotary(block, settings, padding, configured_positions)
    obstacle = _packing_obstacle(block) if settings.packed_qkv else ""
    notes += filter(None, [*rotary.notes, obstacle and f"Q, K and V are left apart: {obstacle}"])
    packed = settings.packed_qkv and not obstacle
    # These two would only narrow the range of releases that run the model, unless a release is named.
    chunks = bool(kernel.version) and kernel.can("query_seqlens") and block.has_past
    norms = block.norms if kernel.version and kernel.can("qk_norm") and rotary.inside else None
    normed = norms is not None and norms[0].epsilon == norms[1].epsilon
    if norms and normed:
        block = dataclasses.replace(block, query=norms[0].source, key=norms[1].source)
    features += [*rotary.inside, *["packed_qkv"] * packed, *["query_seqlens"] * chunks, *["qk_norm"] * normed]
    form = Form(
        padding=padding,
        packed_qkv=packed,
        do_rotary=bool(rotary.inside),
        rotary_node=rotary.node,
        max_positions=rotary.rows,
        local_window_size=window,
        attention_bias=bias,
        qk_norm=normed,
        query_seqlens=chunks,
        guard=settings.guard,
    )
    return Plan(block, form, max(oldest, *map(kernel.since, features)), newest, rotary.source, tuple(notes))


def _window(keys: int, kernel: Kernel) -> tuple[int, Version, Version | None]:
    """local_window_size, and the oldest and newest release in which it shows that many keys."""
    if not kernel.version or kernel.version >= WINDOW_INCLUDES_SELF:
        return keys, WINDOW_INCLUDES_SELF, None
    if keys == 1:
        raise Refuse(Code.TARGET_FEATURE, "a window of 1 cannot be written for onnxruntime before 1.24")
    return keys - 1, OLDEST, (WINDOW_INCLUDES_SELF[0], WINDOW_INCLUDES_SELF[1] - 1)


@dataclass(frozen=True)
class _RotaryPlan:
    inside: tuple[str, ...] = ()  # with do_rotary, the features that it relies on
    node: bool = False
    rows: int | None = None
    source: str | None = None
    notes: tuple[str, ...] = ()


def _plan_rotary(block: AttentionBlock, settings: Settings, padding: Padding, configured: int | None) -> _RotaryPlan:
    kernel, rotary, notes = settings.kernel, block.rotary, list[str]()
    if rotary is None:
        return _RotaryPlan(notes=("rotary stays as the original nodes: its form is not proven",) * block.rotary_left)
    partial, inside = rotary.dims < block.head_size, list[str]()
    if settings.do_rotary and padding == "right":
        inside = ["do_rotary", "do_rotary_padded"]
        inside += ["do_rotary_interleaved"] * rotary.interleaved + ["do_rotary_partial"] * partial
        lacking = (kernel.why_not(feature) for feature in inside if not kernel.can(feature))
        if obstacle := _rotary_obstacle(block, rotary) or next(lacking, ""):
            inside, notes = [], [f"rotary stays outside the node: {obstacle}"]
    node = not inside and kernel.can("rotary_node_partial" if partial else "rotary_node")
    rows = source = None
    # On the CPU, the graph's own angles for each step are as fast as a table, and have no bound.
    if rotary.positions and (inside or settings.max_positions or rotary.rows or kernel.target is not CPU):
        rows, source = _bound(rotary, settings, configured)
    elif settings.max_positions:
        notes.append(f"--max-positions does not apply, since no table can hold the angles: {rotary.varies}")
    return _RotaryPlan(tuple(inside), node, rows, source, tuple(notes))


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
