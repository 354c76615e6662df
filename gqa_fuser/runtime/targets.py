"""What each execution provider's kernel does. This file is data; `Kernel` reads it.

`run` entries were executed against a reference, WebGPU's on software adapters. `read` entries come from
onnxruntime's source, or from what onnxruntime-genai's model builder emits. `dry` entries were read, and then loaded and
launched by the real CUDA provider over stand-in libraries, which shows nothing about values.
"""

from __future__ import annotations

import copy
from enum import StrEnum, auto
from functools import partial

from gqa_fuser.report import Support, Target, TargetsReport


class Feature(StrEnum):
    """Something that a kernel may get wrong. The values are part of the public interface."""

    OPERATOR = auto()
    FLOAT32 = auto()
    FLOAT16 = auto()
    BFLOAT16 = auto()
    PACKED_QKV = auto()
    DO_ROTARY = auto()
    DO_ROTARY_PADDED = auto()
    DO_ROTARY_INTERLEAVED = auto()
    DO_ROTARY_PARTIAL = auto()
    ROTARY_NODE = auto()
    ROTARY_NODE_PARTIAL = auto()
    POSITION_IDS = auto()
    ATTENTION_BIAS = auto()
    WINDOW = auto()
    SOFTCAP = auto()
    HEAD_SINK = auto()
    QK_NORM = auto()
    WEIGHTS_OUTPUT = auto()
    QUERY_SEQLENS = auto()
    NON_CAUSAL = auto()
    NO_PAST = auto()
    BATCH_CHUNK = auto()
    GROWING_CACHE = auto()
    SHARED_BUFFER = auto()
    WINDOW_CACHE = auto()
    WINDOW_CACHE_BIAS = auto()
    QUANTIZED_CACHE = auto()
    BORROWED = auto()
    BORROWED_WINDOW = auto()
    BORROWED_NO_PRESENT = auto()
    STATIC_CACHE = auto()
    HALF_SHARED = auto()
    ROTARY_SWITCH = auto()
    CHUNK = auto()
    GRAPH_CAPTURE = auto()
    CAPTURED_WINDOW = auto()
    QUANTIZED_CACHE_4_BITS = auto()
    WEIGHTS_4_BITS = auto()
    WEIGHTS_8_BITS = auto()
    QUANTIZED_TABLE = auto()
    SKIP_NORM = auto()
    HALF_SKIP_NORM = auto()
    ACTIVATIONS = auto()
    STRETCHED_AND = auto()


FEATURES = {
    Feature.OPERATOR: "separate Q/K/V and seven inputs",
    Feature.FLOAT32: "a float32 kernel",
    Feature.FLOAT16: "a float16 kernel",
    Feature.BFLOAT16: "a bfloat16 kernel",
    Feature.PACKED_QKV: "Q, K and V as one input",
    Feature.DO_ROTARY: "rotary inside the node",
    Feature.DO_ROTARY_PADDED: "do_rotary on a right-padded batch",
    Feature.DO_ROTARY_INTERLEAVED: "do_rotary with interleaved pairs",
    Feature.DO_ROTARY_PARTIAL: "do_rotary on part of each head",
    Feature.ROTARY_NODE: "RotaryEmbedding in front of the node",
    Feature.ROTARY_NODE_PARTIAL: "RotaryEmbedding on part of each head",
    Feature.POSITION_IDS: "the position_ids input",
    Feature.ATTENTION_BIAS: "the attention_bias input",
    Feature.WINDOW: "local_window_size",
    Feature.SOFTCAP: "softcap",
    Feature.HEAD_SINK: "attention sinks",
    Feature.QK_NORM: "Q/K norm inside the node",
    Feature.WEIGHTS_OUTPUT: "the attention weights as an output",
    Feature.QUERY_SEQLENS: "the query_seqlens input",
    Feature.NON_CAUSAL: "causal=0",
    Feature.NO_PAST: "no past inputs",
    Feature.BATCH_CHUNK: "several new tokens after a past, in a batch",
    Feature.GROWING_CACHE: "a present that is longer than its past",
    Feature.SHARED_BUFFER: "past and present in one buffer",
    Feature.WINDOW_CACHE: "sliding_window_cache",
    Feature.WINDOW_CACHE_BIAS: "attention_bias with sliding_window_cache",
    Feature.QUANTIZED_CACHE: "a quantized cache",
    Feature.BORROWED: "empty K and V, with another layer's cache",
    Feature.BORROWED_WINDOW: "local_window_size with empty K and V",
    Feature.BORROWED_NO_PRESENT: "empty K and V, and no presents",
    Feature.STATIC_CACHE: "a present as long as its past, in another buffer",
    Feature.HALF_SHARED: "a shared buffer for the keys alone",
    Feature.ROTARY_SWITCH: "do_rotary with tables that an If chooses",
    Feature.CHUNK: "several new tokens after a past",
    Feature.GRAPH_CAPTURE: "graph capture",
    Feature.CAPTURED_WINDOW: "local_window_size under graph capture",
    Feature.QUANTIZED_CACHE_4_BITS: "a cache in 4 bits",
    Feature.WEIGHTS_4_BITS: "MatMulNBits with 4 bits",
    Feature.WEIGHTS_8_BITS: "MatMulNBits with 8 bits",
    Feature.QUANTIZED_TABLE: "GatherBlockQuantized on MatMulNBits' weights",
    Feature.SKIP_NORM: "SkipSimplifiedLayerNormalization",
    Feature.HALF_SKIP_NORM: "that norm in half precision, with large values",
    Feature.ACTIVATIONS: "QuickGelu, FastGelu and Gelu",
    Feature.STRETCHED_AND: "And, if it broadcasts along the last axis",
}

_run = partial(Support, evidence="run")
_dry = partial(Support, evidence="dry")
_read = partial(Support, evidence="read")


def _table(otherwise: Support, **entries: Support) -> dict[str, Support]:
    given = {Feature(name): support for name, support in entries.items()}
    return {feature.value: given.get(feature, otherwise) for feature in Feature}


CPU = Target(
    "cpu",
    "CPUExecutionProvider",
    "the CPU provider, and onnxruntime-web's wasm backend",
    _table(
        _run("right"),
        bfloat16=_run("error"),
        position_ids=_run("right", since="1.22"),
        attention_bias=_run("right", since="1.22"),
        head_sink=_run("right", since="1.23"),
        qk_norm=_run("error"),
        weights_output=_run("right", since="1.23"),
        query_seqlens=_run("right", since="1.32"),
        non_causal=_run("right", since="1.30"),
        batch_chunk=_run("error"),
        window_cache=_run("right", since="1.29"),
        window_cache_bias=_run("right", since="1.30"),
        quantized_cache=_run("right", since="1.28", before="wrong"),
        borrowed=_run("right", since="1.27"),
        borrowed_window=_run("right", since="1.27"),
        borrowed_no_present=_run("right", since="1.31"),
        half_shared=_run("right", since="1.30", before="wrong"),
        graph_capture=_run("error"),
        captured_window=_run("error"),
        quantized_cache_4_bits=_run("right", since="1.28", before="wrong"),
        weights_8_bits=_run("right", since="1.22", before="unknown"),
        quantized_table=_run("right", since="1.23"),
        half_skip_norm=_run("right", since="1.22", before="unknown"),
    ),
    padding="any",
    packed_qkv=True,
    do_rotary=True,
    notes=(
        "Before 1.24, local_window_size=W shows W + 1 keys.",
        "On a first prompt, only the first element of position_ids is read.",
        "With empty K and V and no presents, 1.27 to 1.30 crash the process.",
        "In 1.27, a quantized cache is wrong for each row of a batch but the first.",
    ),
)

CUDA = Target(
    "cuda",
    "CUDAExecutionProvider",
    "NVIDIA GPUs",
    _table(
        _read("right"),
        **dict.fromkeys(("operator", "float16", "bfloat16", "packed_qkv", "window", "softcap"), _dry("right")),
        **dict.fromkeys(("do_rotary", "do_rotary_padded", "do_rotary_interleaved", "do_rotary_partial"), _dry("right")),
        **dict.fromkeys(("growing_cache", "shared_buffer", "graph_capture", "captured_window"), _dry("right")),
        **dict.fromkeys(("weights_4_bits", "skip_norm", "activations"), _dry("right")),
        float32=_dry("error"),
        rotary_node=_read("wrong"),
        rotary_node_partial=_read("wrong"),
        position_ids=_read("right", since="1.25", before="unknown"),
        attention_bias=_read("unknown", since="1.29"),
        head_sink=_dry("right", since="1.23"),
        qk_norm=_dry("right", since="1.28"),
        weights_output=_read("error"),
        query_seqlens=_dry("right", since="1.32"),
        non_causal=_read("right", since="1.32"),
        batch_chunk=_read("error"),
        window_cache=_dry("right", since="1.32", before="unknown"),
        window_cache_bias=_read("error"),
        quantized_cache=_dry("right", since="1.32", before="unknown"),
        borrowed=_dry("right", since="1.32", before="unknown"),
        borrowed_window=_dry("right", since="1.32", before="unknown"),
        borrowed_no_present=_read("right", since="1.32", before="unknown"),
        quantized_cache_4_bits=_read("error"),
        weights_8_bits=_dry("right", since="1.23", before="unknown"),
        quantized_table=_dry("right", since="1.24", before="unknown"),
        half_skip_norm=_read("right", since="1.28", before="wrong"),
        stretched_and=_read("unknown"),
        half_shared=_read("unknown"),
    ),
    padding="compact",
    packed_qkv=True,
    do_rotary=True,
    notes=(
        "An optimizer of this provider folds RotaryEmbedding into the node, and loses its positions and interleaving.",
        "attention_bias costs it the flash kernel, and that optimizer has made invalid graphs with it.",
        "Before 1.28, SkipSimplifiedLayerNormalization sums squares in half precision, and large values give zeros.",
    ),
)

DML = Target(
    "dml",
    "DmlExecutionProvider",
    "DirectML",
    _table(
        _read("ignored"),
        operator=_read("right"),
        float32=_read("right"),
        float16=_read("right"),
        bfloat16=_read("unknown"),
        packed_qkv=_read("error"),
        rotary_node=_read("right"),
        rotary_node_partial=_read("unknown"),
        qk_norm=_read("unknown"),
        weights_output=_read("unknown"),
        query_seqlens=_read("unknown"),
        non_causal=_read("unknown"),
        no_past=_read("unknown"),
        batch_chunk=_read("wrong"),
        chunk=_read("wrong"),
        quantized_cache_4_bits=_read("unknown"),
        skip_norm=_read("right"),
        half_skip_norm=_read("unknown"),
        activations=_read("right"),
        stretched_and=_read("unknown"),
        weights_4_bits=_read("right"),
        weights_8_bits=_read("unknown"),
        quantized_table=_read("unknown"),
        graph_capture=_read("right"),
        growing_cache=_read("wrong"),
        shared_buffer=_read("right"),
        window_cache=_read("unknown"),
        window_cache_bias=_read("unknown"),
        quantized_cache=_read("unknown"),
        borrowed=_read("unknown"),
        borrowed_window=_read("unknown"),
        borrowed_no_present=_read("unknown"),
        static_cache=_read("wrong"),
        half_shared=_read("wrong"),
    ),
    padding="compact",
    packed_qkv=False,
    do_rotary=False,
    notes=(
        "The kernel never reads its past inputs, so each present must be bound to the buffer of its past.",
        "It writes several new tokens from slot 0, over any past.",
    ),
)

TRT_RTX = Target(
    "trt-rtx",
    "NvTensorRTRTXExecutionProvider",
    "TensorRT for RTX",
    _table(
        _read("unknown"),
        operator=_read("right"),
        float16=_read("right"),
        bfloat16=_read("right"),
        packed_qkv=_read("right"),
        do_rotary=_read("right"),
        do_rotary_padded=_read("right"),
        rotary_node=_read("error"),
        rotary_node_partial=_read("error"),
        window=_read("right"),
        softcap=_read("right"),
        shared_buffer=_read("right"),
        chunk=_read("right"),
        graph_capture=_read("right"),
        captured_window=_read("right"),
    ),
    padding="compact",
    packed_qkv=True,
    do_rotary=True,
    notes=("Its kernel's source is not public. These entries are what the model builder emits for it.",),
)

WEBGPU = Target(
    "webgpu",
    "WebGpuExecutionProvider",
    "native WebGPU: the Python plugin, and ort.webgpu.min.js from 1.23",
    _table(
        _run("right"),
        operator=_run("right", since="1.23"),
        bfloat16=_run("error"),
        do_rotary_padded=_run("right", since="1.31", before="wrong"),
        do_rotary_interleaved=_run("right", since="1.24", before="wrong"),
        position_ids=_run("ignored"),
        attention_bias=_run("right", since="1.24", before="wrong"),
        window=_run("right", since="1.24", before="wrong"),
        softcap=_run("ignored"),
        head_sink=_run("right", since="1.31", before="unknown"),
        qk_norm=_run("right", since="1.31", before="unknown"),
        weights_output=_run("error"),
        query_seqlens=_run("ignored"),
        non_causal=_run("error"),
        no_past=_run("right", since="1.31", before="wrong"),
        batch_chunk=_run("error"),
        window_cache=_run("error"),
        window_cache_bias=_run("error"),
        quantized_cache=_run("error"),
        borrowed=_run("right", since="1.32", before="unknown"),
        borrowed_window=_run("ignored"),
        borrowed_no_present=_run("right", since="1.32", before="unknown"),
        static_cache=_run("right", since="1.32", before="unknown"),
        graph_capture=_run("right", since="1.32", before="unknown"),
        captured_window=_run("ignored"),
        stretched_and=_run("wrong"),
        quantized_cache_4_bits=_run("error"),
        weights_8_bits=_run("right", since="1.31", before="unknown"),
        quantized_table=_run("right", since="1.31", before="unknown"),
        half_shared=_read("unknown"),
    ),
    padding="any",
    packed_qkv=True,
    do_rotary=True,
    notes=("ort.min.js and ort.all.min.js load JSEP, not this kernel.",),
)

JSEP = Target(
    "webgpu-jsep",
    "JsExecutionProvider",
    "onnxruntime-web's TypeScript WebGPU kernels: ort.min.js and ort.all.min.js",
    _table(
        _run("right"),
        operator=_run("right", since="1.21", before="wrong"),
        float16=_read("right"),
        half_skip_norm=_read("right"),
        stretched_and=_read("unknown"),
        bfloat16=_read("error"),
        packed_qkv=_run("right", since="1.21"),
        do_rotary=_run("right", since="1.22"),
        do_rotary_padded=_run("wrong"),
        do_rotary_interleaved=_run("error"),
        do_rotary_partial=_run("wrong"),
        position_ids=_run("ignored"),
        attention_bias=_run("ignored"),
        window=_run("ignored"),
        softcap=_run("error"),
        head_sink=_run("ignored"),
        qk_norm=_run("error"),
        weights_output=_read("unknown"),
        query_seqlens=_run("error"),
        non_causal=_run("error"),
        no_past=_run("error"),
        shared_buffer=_run("wrong"),
        window_cache=_read("error"),
        window_cache_bias=_read("error"),
        quantized_cache=_read("unknown"),
        borrowed=_read("unknown"),
        borrowed_window=_read("unknown"),
        borrowed_no_present=_read("unknown"),
        static_cache=_run("wrong"),
        rotary_switch=_read("unknown"),
        graph_capture=_read("unknown"),
        captured_window=_read("unknown"),
        quantized_cache_4_bits=_read("unknown"),
        weights_4_bits=_run("right"),
        weights_8_bits=_run("error"),
        quantized_table=_read("unknown"),
        half_shared=_read("unknown"),
    ),
    padding="compact",
    packed_qkv=False,
    do_rotary=False,
    notes=(
        "No form of the operator is right on JSEP 1.20.",
        "MatMulNBits is wrong with blocks of 64 or more, and with a padded last block.",
    ),
)

PORTABLE = Target(
    "portable",
    None,
    "separate Q/K/V, rotary outside and seven inputs: what the CPU and both WebGPU kernels agree on",
    _table(
        _run("unknown"),
        operator=_run("right", since="1.21", before="wrong"),
        float32=_run("right"),
        float16=_run("right"),
        rotary_node=_run("right"),
        rotary_node_partial=_run("right"),
        growing_cache=_run("right"),
        batch_chunk=_run("error"),
        chunk=_run("right"),
        weights_4_bits=_read("right"),
        skip_norm=_run("right"),
        activations=_run("right"),
        stretched_and=_run("wrong"),
    ),
    padding="compact",
    packed_qkv=False,
    do_rotary=False,
    notes=("No form of the operator is right on JSEP 1.20.", "For CUDA use its own target: see that one's notes."),
)

TARGETS = (CPU, CUDA, DML, TRT_RTX, WEBGPU, JSEP, PORTABLE)
# The sessions that each target stands for. Each has the operator table's providers that are offered a node before the
# CPU's. TensorRT-RTX has no list of kernels, so it is held to those of the other provider for its GPUs.
PROVIDERS: dict[str, list[tuple[str, ...]]] = {
    CPU.name: [()],
    CUDA.name: [("cuda",)],
    DML.name: [("dml",)],
    TRT_RTX.name: [("cuda",)],
    WEBGPU.name: [("webgpu",)],
    JSEP.name: [("jsep",)],
    PORTABLE.name: [(), ("webgpu",), ("jsep",)],
}
# These compute with int64 on the device, so a value that sets a shape has to be copied back. The others leave it to the
# CPU provider.
INTEGERS_ON_DEVICE = (CUDA, DML, TRT_RTX)
# The option of each provider that turns graph capture on, by the target's name.
STATIC_SHAPE_SWITCHES = {
    CUDA.name: "enable_cuda_graph",
    DML.name: "enable_graph_capture",
    WEBGPU.name: "enableGraphCapture",
    TRT_RTX.name: "enable_cuda_graph",
}


def targets() -> TargetsReport:
    """What each target's kernel does with each feature, and whether that was run or only read."""
    descriptions = {feature.value: text for feature, text in FEATURES.items()}
    return TargetsReport(descriptions, copy.deepcopy(TARGETS))
