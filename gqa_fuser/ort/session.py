"""The installed onnxruntime: its version, its providers and its sessions."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _state

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.ort.releases import Version, oldest_loader, parse_version, show

CPU = "CPUExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
# onnxruntime's exceptions share no base class but Exception.
FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    UnicodeDecodeError,
    *(each for each in vars(_state).values() if isinstance(each, type) and issubclass(each, Exception)),
)
INSTALLED: Version = parse_version(".".join(ort.__version__.split(".")[:2]))


def reason(error: Exception) -> str:
    """onnxruntime's message on one line, without its status code."""
    return " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ").split(" : ", 2)[-1][:400]


def require_loadable(ir_version: int, opset: int) -> None:
    """Raise if the model is newer than the installed runtime, which analysis and verification both use."""
    needed = oldest_loader(ir_version, opset)
    if needed is not None and needed <= INSTALLED:
        return
    from onnx import TensorProto, helper

    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    empty = helper.make_graph([], "empty", [value], [value])
    model = helper.make_model(empty, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
    try:
        small_session(model.SerializeToString())
    except FAILURES as error:
        raise InputError(
            f"The model has IR version {ir_version} and opset {opset}, which the installed onnxruntime "
            f"{show(INSTALLED)} cannot load. Upgrade onnxruntime, or export with an older opset."
        ) from error


def small_session(model: bytes) -> Any:
    """A session that is quick to make and holds no memory between runs."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return ort.InferenceSession(model, options, providers=[CPU], enable_fallback=False)


def provider_name(name: str) -> str:
    """onnxruntime's name for an installed provider, from that name or a short one such as `cuda`."""
    short = name.lower().removesuffix("executionprovider")
    short = {"trt-rtx": "nvtensorrtrtx", "directml": "dml"}.get(short, short)
    if short == "webgpu":
        _register_webgpu()
    installed = dict.fromkeys([*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())])
    for provider in installed:
        if provider.lower().removesuffix("executionprovider") == short:
            return str(provider)
    extra = " WebGPU needs the package onnxruntime-ep-webgpu and an adapter." if short == "webgpu" else ""
    raise UsageError(f"The provider '{name}' is not installed. Choose one of: {', '.join(installed)}.{extra}")


def model_session(model: Path | bytes, provider: str = CPU, threads: int = 0) -> Any:
    """A session as a user would make it, which never falls back to another provider."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source = model if isinstance(model, bytes) else os.fspath(model)
    if provider == WEBGPU and _register_webgpu():
        options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == provider][:1], {})
        session = ort.InferenceSession(source, options, enable_fallback=False)
    else:
        session = ort.InferenceSession(source, options, providers=[provider], enable_fallback=False)
    if provider not in session.get_providers():
        raise UsageError(f"{provider} is installed but could not start. Check its driver and libraries.")
    return session


def run_in_place(session: Any, feeds: dict[str, Any], shared: dict[str, str], outputs: list[str]) -> list[Any]:
    """Run with each present (a key of `shared`) bound to the memory of its past, and return the other outputs."""
    binding = session.io_binding()
    values = {n: v if isinstance(v, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(v) for n, v in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in outputs:
        binding.bind_output(name)
    for present, past in shared.items():
        binding.bind_ortvalue_output(present, values[past])
    session.run_with_iobinding(binding)
    return [value.numpy() for value in binding.get_outputs()[: len(outputs)]]


@functools.cache
def _register_webgpu() -> bool:
    """Whether WebGPU comes from its plugin, which this registers."""
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        return False
    if not any(device.ep_name == WEBGPU for device in ort.get_ep_devices()):
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return True


def on_device(array: Any, provider: str) -> Any:
    """The array in the provider's own memory where Python can put it there, so that runs do not copy it."""
    device = {"CUDAExecutionProvider": "cuda", "NvTensorRTRTXExecutionProvider": "cuda", "DmlExecutionProvider": "dml"}
    return ort.OrtValue.ortvalue_from_numpy(array, device.get(provider, "cpu"))
