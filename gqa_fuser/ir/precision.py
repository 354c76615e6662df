"""What `--precision` means for a target, and what a model quantizes already."""

from __future__ import annotations

from typing import get_args

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Node
from gqa_fuser.options import KvCache, Options, Precision
from gqa_fuser.runtime.kernel import find_target
from gqa_fuser.runtime.targets import CPU, CUDA, DML, WEBGPU

BITS = {"int4": 4, "int8": 8}
BLOCK_SIZES = (16, 32, 64, 128, 256)
DEFAULT_BLOCK_SIZE = 32
_HALVES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_IN_INT8 = 4  # the accuracy_level at which a kernel may round the activations to 8 bits


def require_consistent(options: Options) -> None:
    for flag, value, allowed in (("precision", options.precision, Precision), ("kv-cache", options.kv_cache, KvCache)):
        if value is not None and value not in get_args(allowed):
            raise UsageError(f"--{flag} is one of {', '.join(get_args(allowed))}, not '{value}'.")
    if options.block_size not in (None, *BLOCK_SIZES):
        raise UsageError(f"--block-size is one of {', '.join(map(str, BLOCK_SIZES))}.")
    if options.precision not in BITS and (options.block_size or options.exclude):
        raise UsageError("--block-size and --exclude need --precision int4 or int8.")
    if options.calibration and options.precision not in BITS and options.kv_cache not in BITS:
        raise UsageError("--calibration needs --precision or --kv-cache, with int4 or int8.")
    if options.layout == "transformers.js" and (options.precision == "bf16" or options.kv_cache in BITS):
        raise UsageError("transformers.js takes caches of float32 or float16 only.")


def half_type(options: Options) -> int | None:
    """What float32 becomes. Beside quantized weights, that is the target's usual type."""
    if options.precision not in BITS:
        return _HALVES.get(options.precision or "")
    has_no_name = options.layout == "transformers.js" and options.precision == "int8"
    is_gpu = find_target(options.target).name in (CUDA.name, DML.name, WEBGPU.name)
    return TensorProto.FLOAT16 if is_gpu and not has_no_name else None


def quantizes_activations(facts: Facts) -> bool:
    return any(node.proto.op_type.startswith("DynamicQuantize") for node in facts.index.nodes())


def accuracy_level(options: Options, product: Node, is_half: bool) -> int:
    """As the model builder has it.

    With a level, the CPU provider's float16 kernel gives zeros unless its scales are constants of the node's own graph.
    They are not in a branch, nor behind the casts that the provider leaves if its optimizer is off.
    """
    target = find_target(options.target)
    if is_half and (target is CPU or product.scope.owner):
        return 0
    return _IN_INT8 if target.name in (CPU.name, WEBGPU.name) else 0
