"""Results as data. `str` gives the text that a command prints, and `to_dict` its JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

SCHEMA_VERSION = 1


@functools.singledispatch
def summary_lines(report: object) -> Iterable[str]:
    """The lines that a command prints. `gqa_fuser.text` registers a function here for each kind of report."""
    return [repr(report)]


class _Report:
    command: ClassVar[str]

    def __str__(self) -> str:
        return "\n".join(summary_lines(self))

    @property
    def ok(self) -> bool:
        return True

    def to_dict(self) -> dict[str, Any]:
        body = json.loads(json.dumps(dataclasses.asdict(self)))  # type: ignore[call-overload]
        for entry, graph in zip(body.get("graphs", ()), getattr(self, "graphs", ()), strict=True):
            entry["report"] = graph.report and graph.report.to_dict()
        return {"schema_version": SCHEMA_VERSION, "command": self.command, "ok": self.ok, **body}


@dataclass(frozen=True)
class Attention:
    """What a layer computes."""

    dtype: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Literal["half", "interleaved", "unproven"] | None
    rotary_dims: int | None
    window: int | None
    softcap: float | None
    sinks: bool
    mask: Literal["causal", "causal+padding", "custom"]
    cache: bool
    causal: bool = True  # False if a token can attend to later ones
    cache_kind: Literal["growing", "trimmed", "windowed", "static", "latent", "shared"] | None = None
    value_size: int | None = None  # the head size of the values, if that is not `head_size`


@dataclass(frozen=True)
class Form:
    """How a layer is written."""

    padding: Literal["any", "compact", "right"]
    packed_qkv: bool  # one projection computes Q, K and V
    do_rotary: bool
    rotary_node: bool  # rotary is com.microsoft RotaryEmbedding, in front of the operator
    max_positions: int | None  # rows of the rotary table, if there is one
    local_window_size: int | None
    attention_bias: bool
    qk_norm: bool  # the operator applies the RMS norm of Q and K
    query_seqlens: bool
    guard: bool
    causal: bool = True  # False if the node has causal=0
    verbatim: bool = False  # the graph's own mask is the bias, and every token keeps its values, padded or not
    borrowed: bool = False  # K and V are empty, and the past is another layer's present
    window_cache: bool = False  # the node has sliding_window_cache, so its cache is only as long as the window
    counted: bool = False  # zeros at the end of a row of the mask are spare room, as genai's Engine has them
    graph_capture: bool = False
    compact_cache: bool = False  # each row of the model's presents lacks its padding, where the original's has it

    @property
    def static_shapes(self) -> bool:
        """True if the layer computes no size at run time, and takes a mask of fixed width."""
        return self.graph_capture


@dataclass(frozen=True)
class Refusal:
    """Why a layer was left alone, and what to try."""

    code: str
    node: str
    found: str
    advice: str


@dataclass(frozen=True)
class Layer:
    """One attention layer's outcome. The status `kept` means that its node already had the planned form."""

    index: int
    node: str
    status: Literal["fused", "kept", "refused"]
    attention: Attention | None = None
    form: Form | None = None
    refusal: Refusal | None = None
    notes: tuple[str, ...] = ()
    error: float | None = None  # the difference from the original layer, relative to its largest output
    branch: str | None = None  # the If branch that it is in. A merged decoder has each of its layers in both
    graph: str | None = None  # the file that it belongs to, in the report on a folder


@dataclass(frozen=True)
class Restriction:
    """Input that the original accepts and the fused model does not. If it is not `enforced`, nothing raises."""

    code: str
    message: str
    enforced: bool = True


@dataclass(frozen=True)
class Hazard:
    """Something in an existing node that the target rejects, or computes wrongly without an error."""

    node: str
    feature: str
    effect: str
    message: str


@dataclass(frozen=True)
class DimFinding:
    """One declaration, with every tensor that repeats it. `axis` is None when the whole entry is at fault."""

    severity: Literal["false", "unknown", "note"]
    tensors: tuple[str, ...]
    axis: int | None
    declared: str
    actual: str | None
    message: str
    example: dict[str, int] | None = None  # sizes at which declared and actual differ


@dataclass(frozen=True)
class Input:
    """One input of the model, and what the graph does with it."""

    name: str
    role: str
    dtype: str
    shape: tuple[int | str, ...] | None  # as derived, which may not be as declared
    kind: str | None = None  # the kind of state or mask, if it is one
    length: int | str | None = None  # the length of a state, or of the axis that a mask belongs to
    output: str | None = None  # the output in which a state comes back
    stated: bool = False  # the role came from the user


@dataclass(frozen=True)
class Scenario:
    """The outcome of comparing two models on one sequence of steps.

    `refused` means that the new model raised as its restrictions say, `failed` that it raised otherwise, and `skipped`
    that the two could not be compared.
    """

    name: str
    status: Literal["ok", "refused", "skipped", "wrong", "failed"]
    error: float | None = None
    detail: str = ""
    graph: str | None = None  # the file that it belongs to, in the report on a folder


@dataclass(frozen=True)
class Graph:
    """One model file of a folder. `left` is a decoder that could not be rewritten.

    `converted` is no decoder, and has only been given another precision. `omitted` is not in the output. Only `verify`
    gives the statuses `compared` and `missing`.
    """

    name: str
    status: Literal["rewritten", "converted", "left", "copied", "omitted", "compared", "missing"]
    ok: bool
    reason: str = ""
    # the graph's own report, if there are several graphs
    report: FuseReport | VerifyReport | DimsReport | UnfuseReport | None = None


LossText = Literal["sampled", "given", "built-in", "random"]  # where the tokens, or an encoder's inputs, come from


@dataclass(frozen=True)
class Loss:
    """How far one model's next-token distributions are from another's."""

    divergence: float  # the mean KL divergence in nats, unless `measure` says otherwise
    agreement: float  # the share of tokens at which both have the same likeliest one
    tokens: int
    text: LossText
    measure: Literal["KL divergence", "relative error"] = "KL divergence"  # the latter if the output is no distribution
    made_up: tuple[str, ...] = ()  # what stood in for real inputs, such as "synthetic speech" or "noise"
    other_outputs: float | None = None  # beside a distribution: the largest relative error of any other result

    @property
    def largest(self) -> float:
        """The figure that a limit is held against."""
        return max(self.divergence, self.other_outputs or 0.0)


RunWeights = Literal["own", "narrow", "staged"]  # the last are its own, loaded a few at a time


@dataclass(frozen=True)
class FinalRun:
    """Where the finished graph, in its own types, was loaded and ran a prompt and a step."""

    provider: str | None  # None if no provider here could run it
    weights: RunWeights = "own"
    reason: str = ""  # why it was not run


@dataclass(frozen=True)
class PassReport:
    """A pass that ran, and what it has to say beyond the report's own fields."""

    name: str
    summary: tuple[str, ...] = ()
    weights: int = 0  # for the pass `weights`: how many weights of a float type the graph had
    float_weights: tuple[tuple[str, int], ...] = ()  # and how many stay float for each reason, with the most first


@dataclass(frozen=True)
class ModelFile:
    """One model file of the output. Its sizes are in bytes, with its data files."""

    path: str
    graph: str  # the name of the graph that it was made from
    dtype: str | None  # as transformers.js calls it, such as fp32 or q4. None for a copy that was not read
    size: int
    input_size: int | None  # None for a model that was given in memory
    loss: Loss | None = None
    passes: tuple[PassReport, ...] = ()  # the passes that gave it its precision
    final_run: FinalRun | None = None


@dataclass(frozen=True)
class Dtypes:
    """The values of `dtype` with which transformers.js can load a folder, those of earlier runs included."""

    available: tuple[str, ...]  # those that every graph has
    defaults: dict[str, str | dict[str, str]]  # by device. If no dtype has every graph, there is one for each


@dataclass(frozen=True)
class FuseReport(_Report):
    command: ClassVar[str] = "fuse"

    target: str
    layers: tuple[Layer, ...]
    nodes_before: int
    oldest_onnxruntime: str | None  # the range of releases that run the result correctly
    newest_onnxruntime: str | None
    max_positions: int | None
    max_positions_source: str | None
    shared_buffer: bool  # whether each past and its present may be one buffer
    restrictions: tuple[Restriction, ...]
    hazards: tuple[Hazard, ...]
    warnings: tuple[str, ...]
    nodes_after: int | None = None
    max_error: float | None = None
    verification: str | None = None  # how the layers were verified
    dims: tuple[DimFinding, ...] = ()  # what the dims pass found and repaired
    cache_bytes: int | None = None  # for the genai layout: one row's cache at max_length
    output: str | None = None
    signature: tuple[Input, ...] = ()  # the inputs of the model that was given
    passes: tuple[PassReport, ...] = ()
    scenarios: tuple[Scenario, ...] = ()  # the scenarios on which the whole model was compared
    consumer: str | None = None  # the library for which the folder was written
    kept_by_consumer: tuple[str, ...] = ()  # the codes of the restrictions that the caller cannot run into
    graphs: tuple[Graph, ...] = ()
    folder: str | None = None  # the folder that was written, if there are several graphs
    loss: Loss | None = None  # against the exactly fused model or, if only that moves the logits, against the input
    bench: BenchReport | None = None  # timings of the input and the output, under `fuse --bench`
    caller: str | None = dataclasses.field(
        default=None, kw_only=True
    )  # anyone, shared-buffer, genai or transformers.js
    final_run: FinalRun | None = dataclasses.field(default=None, kw_only=True)
    files: tuple[ModelFile, ...] = dataclasses.field(default=(), kw_only=True)
    dtypes: Dtypes | None = dataclasses.field(default=None, kw_only=True)  # of a folder for transformers.js

    @property
    def fused(self) -> int:
        return sum(layer.refusal is None for layer in self.layers)

    @property
    def is_only_converted(self) -> bool:
        """True if the input has no decoder, and was given another precision."""
        return {graph.status for graph in self.graphs} - {"copied", "omitted"} == {"converted"}

    @property
    def ok(self) -> bool:
        """Whether there is attention, all causal self-attention is fused, and no node is unsafe.

        An input with no decoder is ok too, if it got the precision that was asked for.
        """
        if self.is_only_converted:
            return all(graph.ok for graph in self.graphs)
        left = [layer for layer in self.layers if layer.refusal and layer.refusal.code != "cross_attention"]
        return bool(self.fused) and not left and not self.hazards and all(graph.ok for graph in self.graphs)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "fused": self.fused, "bench": self.bench and self.bench.to_dict()}


@dataclass(frozen=True)
class Placement:
    """The nodes that ran in one step of a model as it is, after onnxruntime had optimized it."""

    provider: str  # the provider that was asked for
    nodes: dict[str, dict[str, int]]  # by the provider that ran them, and then by operator
    copies_to_host: int  # each waits for the device
    copies_from_host: int


@dataclass(frozen=True)
class InspectReport(FuseReport):
    """What `fuse` would do. The fields that describe a written model are empty."""

    command: ClassVar[str] = "inspect"

    placement: Placement | None = None  # if a provider was named


@dataclass(frozen=True)
class VerifyReport(_Report):
    command: ClassVar[str] = "verify"

    provider: str
    tolerance: float
    metric: str
    scenarios: tuple[Scenario, ...]
    graphs: tuple[Graph, ...] = ()
    loss: Loss | None = None  # set if the loss was asked for. `tolerance` is then the largest divergence, or 0 for any
    inconclusive: str | None = None  # why the scenarios that did agree show too little

    @property
    def ok(self) -> bool:
        statuses = {scenario.status for scenario in self.scenarios}
        agree = "ok" in statuses and not statuses & {"wrong", "failed"} and not self.inconclusive
        return agree and all(graph.ok for graph in self.graphs)


@dataclass(frozen=True)
class DimsReport(_Report):
    command: ClassVar[str] = "dims"

    findings: tuple[DimFinding, ...]
    renamed: dict[str, str]
    output: str | None = None
    graphs: tuple[Graph, ...] = ()
    folder: str | None = None

    @property
    def ok(self) -> bool:
        """Whether nothing in the input was false."""
        return not any(finding.severity == "false" for finding in self.findings)


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one forward pass; None, with a `detail`, if the model cannot run it."""

    model: str
    cache: Literal["growing", "shared"]
    past: int
    new: int
    median_ms: float | None
    low_ms: float | None = None  # the quartiles
    high_ms: float | None = None
    detail: str = ""
    lengths: tuple[int, ...] = ()  # each row's new tokens, without its padding. `new` is the longest
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class GenerationTiming:
    """Milliseconds for a generation through all the graphs of a folder; None, with a `detail`, if one cannot run it."""

    model: str  # the decoder
    prompt: int  # 0 if the input is sound or an image alone
    tokens: int
    median_ms: float | None
    low_ms: float | None = None  # the quartiles
    high_ms: float | None = None
    graph_ms: dict[str, float] = dataclasses.field(default_factory=dict)  # the median of each graph's part
    detail: str = ""


@dataclass(frozen=True)
class BenchReport(_Report):
    command: ClassVar[str] = "bench"

    provider: str
    onnxruntime: str
    load_seconds: dict[str, float]
    timings: tuple[Timing, ...]
    file_bytes: dict[str, int | None] = dataclasses.field(default_factory=dict)  # None for a model in memory
    peak_bytes: dict[str, int | None] = dataclasses.field(default_factory=dict)  # None where it was not measured
    generations: tuple[GenerationTiming, ...] = ()  # of the folders whose decoder works with other graphs


@dataclass(frozen=True)
class Support:
    """What a kernel does with a feature: `status` from release `since` on, and `before` until then."""

    status: Literal["right", "error", "ignored", "wrong", "unknown"]
    evidence: Literal["run", "dry", "read"]  # dry: the real provider ran its host code, and no value was checked
    since: str | None = None
    before: Literal["error", "ignored", "wrong", "unknown"] = "error"


@dataclass(frozen=True)
class Target:
    name: str
    provider: str | None
    description: str
    features: dict[str, Support]
    padding: Literal["any", "compact", "right"]  # this and the next two are its defaults
    packed_qkv: bool
    do_rotary: bool  # whether do_rotary is the default when the padding is `right`
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TargetsReport(_Report):
    command: ClassVar[str] = "targets"

    features: dict[str, str]
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class LeftNode:
    """A fused node that `unfuse` could not decompose into standard operators."""

    node: str
    operator: str
    reason: str


@dataclass(frozen=True)
class UnfuseReport(_Report):
    command: ClassVar[str] = "unfuse"

    opset: int
    replaced: dict[str, int]  # the number of nodes, by operator
    remaining: dict[str, int]  # the number of nodes of each operator in the result that is not standard
    left: tuple[LeftNode, ...]
    nodes_before: int
    nodes_after: int | None = None
    restrictions: tuple[Restriction, ...] = ()
    verified: bool | None = None  # None if that was not tried, and False if the models could not be compared
    verification: str | None = None
    scenarios: tuple[Scenario, ...] = ()
    warnings: tuple[str, ...] = ()
    dims: tuple[DimFinding, ...] = ()
    output: str | None = None
    graphs: tuple[Graph, ...] = ()
    folder: str | None = None
    final_run: FinalRun | None = None

    @property
    def ok(self) -> bool:
        """Whether something was replaced, only standard operators remain, and no comparison had to be left out."""
        return bool(self.replaced) and not self.remaining and self.verified is not False
