"""Replace the attention of an exported ONNX decoder with onnxruntime's GroupQueryAttention, exactly.

The names in `__all__` are the public API. Every module of the package is private, except `integrations.olive`.
"""

import importlib
from typing import TYPE_CHECKING

from gqa_fuser import text  # noqa: F401 (it gives the reports their str)
from gqa_fuser._version import __version__
from gqa_fuser.errors import GqaFuserError, InputError, OutputError, UsageError, VerificationError
from gqa_fuser.garbage_collection import fewer_collections
from gqa_fuser.options import Options, Progress
from gqa_fuser.report import (
    BenchReport,
    DimsReport,
    FuseReport,
    InspectReport,
    Layer,
    Refusal,
    TargetsReport,
    UnfuseReport,
    VerifyReport,
)
from gqa_fuser.runtime.targets import targets

__all__ = [
    "BenchReport",
    "DimsReport",
    "FuseReport",
    "GqaFuserError",
    "InputError",
    "InspectReport",
    "Layer",
    "Options",
    "OutputError",
    "Progress",
    "Refusal",
    "Result",
    "TargetsReport",
    "UnfuseReport",
    "UsageError",
    "VerificationError",
    "VerifyReport",
    "__version__",
    "bench",
    "dims",
    "fuse",
    "inspect",
    "targets",
    "unfuse",
    "verify",
]

if TYPE_CHECKING:
    from gqa_fuser.api import Result, bench, dims, fuse, inspect, unfuse, verify
else:
    # These load onnx and onnxruntime, which `--help` should not wait for.
    _LAZY = ("Result", "bench", "dims", "fuse", "inspect", "unfuse", "verify")

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'gqa_fuser' has no attribute '{name}'")
        with fewer_collections():
            return getattr(importlib.import_module("gqa_fuser.api"), name)

    def __dir__():
        return __all__
