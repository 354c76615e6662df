"""Look up what a target's kernel supports in one release, using `targets.py` and the operator table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx import TensorProto

from gqa_fuser.callers import Caller
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.ops import MS
from gqa_fuser.options import Options
from gqa_fuser.report import Target
from gqa_fuser.runtime.operators import Placement, Use, place
from gqa_fuser.runtime.releases import OLDEST, Version, parse_version, show
from gqa_fuser.runtime.targets import (
    CPU,
    FEATURES,
    INTEGERS_ON_DEVICE,
    JSEP,
    PORTABLE,
    PROVIDERS,
    TARGETS,
    WEBGPU,
    Feature,
)

BLOCK_SIZES = (16, 32, 64, 128, 256)
WASM = "wasm"
_CONTRIB_OPSET = 18  # any standard opset will do for an operator of another domain

_EFFECTS = {
    "error": "rejects",
    "ignored": "silently ignores",
    "wrong": "gives wrong results with",
    "unknown": "is not known to be right with",
}


@dataclass(frozen=True)
class Kernel:
    """A target in one release, or without `version` in the newest.

    `devices` are the other kernels that the caller may run the model on. A feature is right only if it is on them all.
    """

    target: Target
    version: Version | None
    devices: tuple[Kernel, ...] = ()
    in_browser: bool = False  # its CPU provider is that of onnxruntime-web's default build, which has fewer kernels

    @property
    def name(self) -> str:
        return WASM if self.in_browser and self.target is CPU else self.target.name

    def at(self, version: Version) -> Kernel:
        """The same kernel in that release. A device that is pinned to an older release keeps it."""
        devices = tuple(device.at(min(device.version or version, version)) for device in self.devices)
        return replace(self, version=version, devices=devices)

    def status(self, feature: Feature) -> str:
        return self._worst(feature)._own_status(feature)

    def _worst(self, feature: Feature) -> Kernel:
        return next((each for each in (self, *self.devices) if each._own_status(feature) != "right"), self)

    def _own_status(self, feature: Feature) -> str:
        support = self.target.features[feature]
        if self.version and support.since and self.version < parse_version(support.since):
            return support.before
        return support.status

    def can(self, *features: Feature) -> bool:
        return all(self.status(feature) == "right" for feature in features)

    def accepts(self, feature: Feature) -> bool:
        """Like `can`, but allows bfloat16 on the CPU target.

        The CPU provider runs no bfloat16 model at all, so for such a model the default target stands for any provider.
        """
        return self.can(feature) or (feature is Feature.BFLOAT16 and self.target is CPU)

    @property
    def has_integers_on_device(self) -> bool:
        return any(self.target is target for target in INTEGERS_ON_DEVICE)

    def since(self, feature: Feature) -> Version:
        since = self.target.features[feature].since
        return max([parse_version(since) if since else OLDEST, *(device.since(feature) for device in self.devices)])

    def placements(self, use: Use) -> list[Placement]:
        """Where the node goes in each session that the target stands for. The other devices are left out."""
        sessions = PROVIDERS[self.target.name]
        return [place(use, (*own, WASM if self.in_browser else "cpu"), self.version) for own in sessions]

    def takes(self, use: Use) -> bool:
        """True if the node loads and computes the right values here and on each device, if need be on the CPU."""
        return all(each.runs for kernel in (self, *self.devices) for each in kernel.placements(use))

    def runs(self, op: str, dtype: int, opset: int, attributes: Mapping[str, object] | None = None) -> bool:
        """Like `takes`, for a node that is not yet written. `dtype` is the type that it would compute in."""
        return self.takes(Use(op, opset, dtype, attributes=attributes or {}))

    def block_sizes(self, bits: int) -> tuple[int, ...]:
        """Those that MatMulNBits takes, smallest first."""
        return tuple(size for size in BLOCK_SIZES if self._multiplies(bits=bits, block_size=size))

    def pads_blocks(self, bits: int, block_size: int, accuracy_level: int) -> bool:
        """True if MatMulNBits is right for a width that is no multiple of the block size."""
        return self._multiplies(bits=bits, block_size=block_size, accuracy_level=accuracy_level, padded=1)

    def _multiplies(self, **attributes: int) -> bool:
        types = (TensorProto.FLOAT, TensorProto.FLOAT16)
        return all(self.runs(MS + "MatMulNBits", dtype, _CONTRIB_OPSET, attributes) for dtype in types)

    def why_not(self, feature: Feature) -> str:
        worst = self._worst(feature)
        release = f" in onnxruntime {show(worst.version)}" if worst.version else ""
        found = f"{worst.target.name}{release} {_EFFECTS[self.status(feature)]} {FEATURES[feature]}"
        return found if worst is self else f"{found}, and the folder's consumer may choose that device"


def kernel_for(options: Options, caller: Caller) -> Kernel:
    """The target in its release, with every device that the caller may choose."""
    target = find_target(options.target)
    pinned = [Kernel(find_target(name), parse_version(release)) for name, release in caller.devices]
    kernel = Kernel(target, None, tuple(each for device in pinned for each in _devices_behind(device, target)))
    return kernel.at(parse_version(options.ort_version)) if options.ort_version else kernel


def _devices_behind(device: Kernel, target: Target) -> list[Kernel]:
    """A consumer's WebGPU is that of a browser, which may run the model on wasm instead."""
    if device.target is not WEBGPU:
        return [device]
    wasm = Kernel(CPU, device.version, in_browser=True)
    if target is JSEP or target is PORTABLE:  # a web page may load either of the two WebGPU kernels
        return [Kernel(PORTABLE, None, in_browser=True), wasm]
    return [replace(device, in_browser=True), wasm]


def find_target(name: str | None) -> Target:
    """The target with this name, or with a provider of this name. None stands for the CPU."""
    if name is None:
        return CPU
    for target in TARGETS:
        if _short(name) in (target.name, _short(target.provider or target.name)):
            return target
    raise UsageError(f"There is no target '{name}'. Choose one of: {', '.join(target.name for target in TARGETS)}.")


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
