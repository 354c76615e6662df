"""Sessions of another onnxruntime than the installed one, which lives in a process of its own.

This file is both ends. They exchange pickles over the process's standard input and output.
"""

import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
COUNTERS = ("launches", "copies_to_host", "copies_to_device", "replays")  # those of cuda/stand_in.c


class RemoteError(Exception):
    """The other onnxruntime raised."""


class Runtime(contextlib.AbstractContextManager):
    """The onnxruntime that these environment variables lead to. It holds one model at a time."""

    def __init__(self, **variables):
        self._environment = os.environ | {name: str(value) for name, value in variables.items()}
        self._start()

    def _start(self):
        words = [sys.executable, "-P", __file__]
        self._process = subprocess.Popen(words, env=self._environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __exit__(self, *details):
        self._process.__exit__(*details)

    def call(self, method, *arguments):
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            error, value = pickle.load(self._process.stdout)
        except EOFError:
            error = f"the process ended with {self._process.wait()}"
            self._start()  # for the next test
        if error:
            raise RemoteError(error)
        return value

    def open(self, path, provider=CPU, folds=True, **provider_options):
        """Without `folds` there are no optimizers, so that nodes on constants reach their kernels."""
        return RemoteSession(self, *self.call("open", str(path), provider, folds, provider_options))


class RemoteSession:
    """Has the methods of an InferenceSession that the tests use."""

    def __init__(self, runtime, inputs, outputs):
        self.runtime, self._inputs, self._outputs = runtime, inputs, outputs

    def get_inputs(self):
        return self._inputs

    def get_outputs(self):
        return self._outputs

    def run(self, names, feeds):
        return self.runtime.call("run", names, feeds)

    def run_bound(self, feeds, shared, times=1):
        """Every output by name, with all tensors on the device and each present in `shared` in its past's buffer.

        Under graph capture, only a step that is run several `times` is recorded and replayed.
        """
        return self.runtime.call("run_bound", feeds, shared, times)


class _Host:
    def __init__(self):
        import onnxruntime

        self._ort = onnxruntime
        onnxruntime.set_default_logger_severity(4)
        self._counts = {}

    def version(self):
        return self._ort.__version__

    def open(self, path, provider, folds, provider_options):
        options = self._ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        if not folds:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = self._ort.InferenceSession(
            path, options, providers=[(provider, provider_options)], enable_fallback=False
        )
        self._session.disable_fallback()
        assert self._session.get_providers()[0] == provider
        self._device = "cuda" if provider == CUDA else "cpu"
        sides = self._session.get_inputs(), self._session.get_outputs()
        return [[SimpleNamespace(name=each.name, type=each.type, shape=each.shape) for each in side] for side in sides]

    def run(self, names, feeds):
        return self._session.run(names, feeds)

    def run_bound(self, feeds, shared, times):
        binding = self._session.io_binding()
        values = {name: self._on_device(array) for name, array in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        names = [each.name for each in self._session.get_outputs()]
        for name in names:
            if name in shared:
                binding.bind_ortvalue_output(name, values[shared[name]])
            else:
                binding.bind_output(name, self._device)
        options = self._ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "0" if times > 1 else "-1")
        for _ in range(times):
            before = self._counters()
            self._session.run_with_iobinding(binding, options)
            self._counts = {name: count - before[name] for name, count in self._counters().items()}
        return {name: self._on_host(value) for name, value in zip(names, binding.get_outputs(), strict=True)}

    def counts(self):
        """What the stand-in for CUDA saw in the last bound run."""
        return self._counts

    def _counters(self):
        if self._device != "cuda":
            return {}
        library = ctypes.CDLL("libstand_in.so")
        return {name: ctypes.c_long.in_dll(library, f"stand_in_{name}").value for name in COUNTERS}

    def _on_device(self, array):
        if array.dtype.name != "bfloat16":
            return self._ort.OrtValue.ortvalue_from_numpy(array, self._device, 0)
        assert self._device == "cuda", "this gives no values"
        return self._ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), 16, self._device, 0)

    def _on_host(self, value):
        if value.data_type() != "tensor(bfloat16)":
            return value.numpy()
        import ml_dtypes
        import numpy

        return numpy.zeros(value.shape(), ml_dtypes.bfloat16)


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # onnxruntime prints some errors
    host = _Host()
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = None, getattr(host, method)(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
