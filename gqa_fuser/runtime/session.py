"""The installed onnxruntime: its version, its providers and its sessions."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnx import TensorProto, helper

from gqa_fuser.errors import InputError, UsageError
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.runtime.releases import Version, oldest_loader, parse_version, show

CPU = "CPUExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
TRT_RTX = "NvTensorRTRTXExecutionProvider"
INSTALLED: Version = parse_version(".".join(ort.__version__.split(".")[:2]))

_FATAL_ONLY = 4  # the log severity that shows only fatal errors
_LONGEST_REASON = 400
_PLAIN_IR, _PLAIN_OPSET = 8, 14  # every supported release loads these
_SHORT_NAMES = {"trt-rtx": "nvtensorrtrtx", "directml": "dml"}
_DEVICES = {"CUDAExecutionProvider": "cuda", TRT_RTX: "cuda", "DmlExecutionProvider": "dml"}
_PLUGINS = {WEBGPU: "onnxruntime_ep_webgpu", TRT_RTX: "onnxruntime_ep_nv_tensorrt_rtx"}
_NOT_REPLAYED = "-1"  # the `gpu_graph_id` of a run that the provider neither records nor replays
# The errors with which session creation ends if the graph has resolved, but no provider may take its nodes.
_RESOLVED = re.compile("disabled fallback to the CPU|fallback to CPU EP has been|Could not find an implementation")


class CannotRun(Refuse):
    """onnxruntime rejected a model, or its inputs."""

    def __init__(self, found: str) -> None:
        super().__init__(Code.PROBE_FAILED, found)


class CannotLoad(CannotRun):
    pass


@contextmanager
def _failures_as(kind: type[CannotRun]) -> Iterator[None]:
    """Convert any exception to `kind`. Wrap only onnxruntime calls, whose exceptions have no common base class."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        line = " ".join(str(error).split())
        without_status = line.removeprefix("[ONNXRuntimeError] : ").split(" : ", 2)[-1]
        raise kind(without_status[:_LONGEST_REASON]) from error


class Session:
    """A session that raises CannotLoad and CannotRun, and never falls back to another provider."""

    def __init__(self, model: Path | bytes, options: ort.SessionOptions, providers: Sequence[Any] | None) -> None:
        options.log_severity_level = _FATAL_ONLY
        source = model if isinstance(model, bytes) else os.fspath(model)
        with _failures_as(CannotLoad):
            self._session = ort.InferenceSession(source, options, providers=providers, enable_fallback=False)

    @property
    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Array]:
        with _failures_as(CannotRun):
            return list(self._session.run(outputs, feeds))

    def profile(self) -> list[dict[str, Any]]:
        """The profiler's event for each node that has run. The session must have been made with a `profile` folder."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        return [event["args"] for event in events if "provider" in event.get("args", {})]

    def run_in_place(self, feeds: Mapping[str, Any], outputs: Sequence[str], shared: Mapping[str, str]) -> list[Array]:
        """Run with each present (a key of `shared`) bound to the memory of its past."""
        with _failures_as(CannotRun):
            binding = self._session.io_binding()
            values = {name: _as_value(feed) for name, feed in feeds.items()}
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            for name in outputs:
                binding.bind_output(name)
            for present, past in shared.items():
                binding.bind_ortvalue_output(present, values[past])
            options = ort.RunOptions()
            options.add_run_config_entry("gpu_graph_id", _NOT_REPLAYED)  # the buffers differ from run to run
            self._session.run_with_iobinding(binding, options)
            return [value.numpy() for value in binding.get_outputs()[: len(outputs)]]


def _as_value(feed: Any) -> ort.OrtValue:
    return feed if isinstance(feed, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(feed)


def _frugal_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    return options


def small_session(model: bytes) -> Session:
    """A session that is quick to make and holds no memory between runs."""
    return Session(model, _frugal_options(), [CPU])


def literal_session(model: bytes) -> Session:
    """A session that runs every node as it is written, with no graph optimizations, on all cores."""
    options = _frugal_options()
    options.intra_op_num_threads = 0
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return Session(model, options, [CPU])


def model_session(
    model: Path | bytes,
    provider: str = CPU,
    threads: int = 0,
    settings: Mapping[str, str] | None = None,
    profile: Path | None = None,
) -> Session:
    """A session as a user would make it. `settings` are the provider's, and `profile` is a folder."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = os.fspath(profile / "profile")
    if device := _plugin_device(provider):
        options.add_provider_for_devices([device], dict(settings or {}))
        session = Session(model, options, None)
    else:
        session = Session(model, options, [(provider, dict(settings or {}))])
    if provider not in session.providers:
        raise UsageError(f"{provider} is installed but could not start. Check its driver and libraries.")
    return session


@functools.cache
def can_start(provider: str) -> bool:
    """True if the provider is installed, and finds its driver and a device."""
    try:
        model_session(_empty_model(_PLAIN_IR, _PLAIN_OPSET), provider_name(provider))
    except (CannotLoad, UsageError):
        return False
    return True


def _empty_model(ir_version: int, opset: int) -> bytes:
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    empty = helper.make_graph([], "empty", [value], [value])
    model = helper.make_model(empty, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
    return bytes(model.SerializeToString())


def resolve(model: bytes) -> None:
    """Raise CannotLoad unless the graph resolves. It needs no kernels, so it also takes a model that is for a GPU.

    Forbidding the only provider makes onnxruntime stop after resolving the graph, and before making any kernel.
    """
    options = _frugal_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        Session(model, options, [CPU])
    except CannotLoad as error:
        if not _RESOLVED.search(error.found):
            raise


def require_loadable(ir_version: int, opset: int) -> None:
    """Raise if the model is newer than the installed runtime, which analysis and verification both use."""
    needed = oldest_loader(ir_version, opset)
    if needed is not None and needed <= INSTALLED:
        return
    try:
        small_session(_empty_model(ir_version, opset))
    except CannotLoad as error:
        raise InputError(
            f"The model has IR version {ir_version} and opset {opset}, which the installed onnxruntime "
            f"{show(INSTALLED)} cannot load. Upgrade onnxruntime, or export with an older opset."
        ) from error


def provider_name(name: str) -> str:
    """onnxruntime's name for an installed provider, from that name or a short one such as `cuda`."""
    short = _SHORT_NAMES.get(_short_name(name), _short_name(name))
    plugin = next((provider for provider in _PLUGINS if _short_name(provider) == short), None)
    if plugin:
        _plugin_device(plugin)
    installed = dict.fromkeys([*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())])
    for provider in installed:
        if _short_name(provider) == short:
            return str(provider)
    extra = f" It needs the package {_PLUGINS[plugin].replace('_', '-')}, and a device for it." if plugin else ""
    raise UsageError(f"The provider '{name}' is not installed. Choose one of: {', '.join(installed)}.{extra}")


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


@functools.cache
def _plugin_device(provider: str) -> Any:
    """The provider's first device, if it comes from a plugin. This registers the plugin."""
    if provider not in _PLUGINS or importlib.util.find_spec(_PLUGINS[provider]) is None:
        return None
    if not any(device.ep_name == provider for device in ort.get_ep_devices()):
        try:
            library = importlib.import_module(_PLUGINS[provider]).get_library_path()
            with _failures_as(CannotLoad):
                ort.register_execution_provider_library(provider, library)
        except (CannotLoad, ImportError, OSError) as error:
            raise UsageError(f"{provider} is installed but could not start ({error}). Check its driver.") from error
    return next((device for device in ort.get_ep_devices() if device.ep_name == provider), None)


def on_device(array: Array, provider: str) -> Any:
    """The array in the provider's own memory, so that runs do not copy it. On the CPU it is the same memory."""
    device = _plugin_device(provider)
    if device is None:
        return ort.OrtValue.ortvalue_from_numpy(array, _DEVICES.get(provider, "cpu"))
    memory = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, memory_info=memory)
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])
    return value
