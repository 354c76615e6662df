"""Hold a finished model's nodes against the operator table, and derive from it the releases that run the model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import NeedsDynamicShapes
from gqa_fuser.errors import UsageError, VerificationError
from gqa_fuser.graph.index import Node
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.ir.settings import Settings
from gqa_fuser.lower.operator_uses import Usage, on_device, usages
from gqa_fuser.runtime.kernel import Kernel
from gqa_fuser.runtime.operators import Use, is_listed, type_name
from gqa_fuser.runtime.releases import RELEASES, Version, oldest_loader, parse_version, show
from gqa_fuser.runtime.targets import CPU, CUDA, TRT_RTX, WEBGPU

_VERBS = {
    "no_kernel": "has no kernel for",
    "error": "raises on",
    "wrong": "gives wrong results with",
    "host": "leaves to the CPU",
}
_SHOWN_ATTRIBUTES = ("reduction", "bits", "block_size", "accuracy_level", "kv_cache_bit_width")
_TYPE_NAMES: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}


class KernelsPass(Pass):
    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.kernel.target is not TRT_RTX  # its parser takes whole graphs, by rules that are not public

    def run(self) -> Decoder:
        decoder = self.decoder
        table = KernelCheck(decoder.facts, decoder.reference.facts, self.settings)
        table.require_pinned_releases()
        oldest, newest = table.releases()
        if warnings := tuple(table.warnings()):
            decoder = decoder.reporting(warnings=(*decoder.report.warnings, *warnings))
        if (oldest, newest) == table.given:
            return decoder
        found = {"oldest_onnxruntime": show(oldest), "newest_onnxruntime": newest and show(newest)}
        return decoder.rewritten_as(decoder.model.annotated(**found)).reporting(**found)


def require_kernels(facts: Facts, original: Facts, settings: Settings) -> None:
    """For the model as it is written: raise if a node that came after the pass fails in a release that is named."""
    if settings.kernel.target is TRT_RTX:
        return
    table = KernelCheck(facts, original, settings)
    table.require_pinned_releases()
    if fault := next(filter(None, map(table.fault_in, table.candidates)), None):
        raise VerificationError(f"{fault.sentence}. Nothing was written. Report this as a fault in gqa-fuser.")


@dataclass(frozen=True)
class _Fault:
    """A node that a kernel does not run."""

    kernel: Kernel
    use: Use
    node: Node
    effect: str

    @property
    def sentence(self) -> str:
        release = f" in onnxruntime {show(self.kernel.version)}" if self.kernel.version else ""
        return f"{self.kernel.name}{release} {_VERBS[self.effect]} {_described(self.use, self.node)}"


def _described(use: Use, node: Node) -> str:
    details = [_TYPE_NAMES.get(use.dtype) or type_name(use.dtype), f"opset {use.opset}"]
    details += [f"{name}={use.attributes[name]}" for name in _SHOWN_ATTRIBUTES if use.attributes.get(name)]
    details += ["a padded last block"] if use.attributes.get("padded") else []
    return f"the {node.proto.op_type} node '{node.label}' ({', '.join(details)})"


class KernelCheck:
    """One model's nodes, on the target and on the other devices of its caller."""

    def __init__(self, facts: Facts, original: Facts, settings: Settings) -> None:
        self._facts = facts
        self._original = original
        self._settings = settings
        self._kernel = settings.own_kernel
        self._pins = {name: parse_version(release) for name, release in settings.caller.devices}
        model = facts.index.model
        self._loader = oldest_loader(model.proto.ir_version, model.opset) or RELEASES[-1]
        oldest = model.fusion and model.fusion.oldest_onnxruntime
        newest = model.fusion and model.fusion.newest_onnxruntime
        # The releases in which the form of attention is right.
        self.given = parse_version(oldest) if oldest else self._loader, parse_version(newest) if newest else None
        listed = [each for each in usages(facts) if is_listed(each.use.op) and not self._is_for_any_provider(each.use)]
        self._foreign = [each for each in listed if self._is_foreign(each.use)]
        self._usages = [each for each in listed if each not in self._foreign]

    def _is_for_any_provider(self, use: Use) -> bool:
        """The CPU provider runs no bfloat16 model, so for such a model the default target stands for any provider."""
        return self._kernel.target is CPU and TensorProto.BFLOAT16 in use.slots.values()

    def _is_foreign(self, use: Use) -> bool:
        """True if the input has such a node too, and no release has a kernel for it. It may be for another build."""
        places = (each for release in reversed(RELEASES) for each in self._kernel.at(release).placements(use))
        return all("no_kernel" in each.faults for each in places) and (use.op, use.dtype) in self._in_the_input

    @cached_property
    def _in_the_input(self) -> set[tuple[str, int]]:
        return {(each.use.op, each.use.dtype) for each in usages(self._original)}

    @cached_property
    def _on_device(self) -> set[Node]:
        return on_device(self._facts)

    @property
    def candidates(self) -> list[Version]:
        """The surveyed releases in the given range."""
        oldest, newest = self.given
        return [each for each in RELEASES if min(oldest, RELEASES[-1]) <= each <= (newest or each)]

    def fault_in(self, release: Version) -> _Fault | None:
        return next(self._faults(self._kernel.at(release)), None)

    def _faults(self, kernel: Kernel) -> Iterator[_Fault]:
        for usage in self._usages:
            for place in kernel.placements(usage.use):
                if not place.runs:
                    yield _Fault(kernel, usage.use, usage.nodes[0], min(place.faults - {"cudnn"}))
                elif place.provider == "cpu" and (node := self._preventing_capture(usage)):
                    yield _Fault(kernel, usage.use, node, "host")

    def _preventing_capture(self, usage: Usage) -> Node | None:
        """For nodes that go to the CPU: one whose inputs would have to be copied, if the graph is to be captured."""
        if not self._settings.static_shapes:
            return None
        # Under graph capture WebGPU registers further kernels, for int64, which the table does not have.
        if self._kernel.target is WEBGPU and TensorProto.INT64 in usage.use.slots.values():
            return None
        kept = (node for node in usage.nodes if node.op != "Identity" or node.output.is_output)  # others are removed
        return next((node for node in kept if node in self._on_device), None)

    def require_pinned_releases(self) -> None:
        """Raise unless the model runs on each device of a consumer that brings its own onnxruntime."""
        caller = self._settings.caller.name
        model = self._facts.index.model
        if self._pins and (oldest := min(self._pins.values())) < self._loader:
            raise UsageError(
                f"{caller} comes with onnxruntime {show(oldest)}, which does not load a model of IR version "
                f"{model.proto.ir_version} and opset {model.opset}. Export it with older ones."
            )
        for device in self._settings.kernel.devices:
            if fault := next(self._faults(device), None):
                raise UsageError(f"{caller} may choose a device that cannot run this model: {fault.sentence}.")

    def releases(self) -> tuple[Version, Version | None]:
        """The unbroken range of releases that run every node, around the named release or else up to the newest."""
        candidates = self.candidates or [self.given[0]]
        faults = {release: self.fault_in(release) for release in candidates}
        wanted = min(max(self._kernel.version or candidates[-1], candidates[0]), candidates[-1])
        if fault := faults[wanted]:
            raise self._refusal(fault, [release for release in candidates if release > wanted and not faults[release]])
        runs = (list(run) for _, run in itertools.groupby(candidates, lambda release: faults[release] is None))
        first, *_, last = 2 * next(run for run in runs if wanted in run)
        oldest = max(first, self.given[0])
        # The form may name a later release for the sake of another device, which has that release.
        oldest = min(oldest, self._pins.get(self._kernel.name, oldest))
        return oldest, self.given[1] if last == candidates[-1] else last

    def _refusal(self, fault: _Fault, later: list[Version]) -> UsageError:
        if self._kernel.version is None:
            fault = replace(fault, kernel=self._kernel)
        remedy = f"Name {show(later[0])} or later with --ort-version" if later else "Choose another --target"
        if fault.effect == "host":
            return NeedsDynamicShapes(f"{fault.sentence}, and a graph with copies is not captured. {remedy}")
        return UsageError(f"The result would not run: {fault.sentence}. {remedy}.")

    def warnings(self) -> Iterator[str]:
        for usage in self._foreign[:1]:
            fault = _Fault(replace(self._kernel, version=None), usage.use, usage.nodes[0], "no_kernel")
            yield f"Neither the input nor the result will load: {fault.sentence}."
        if self._kernel.target is CUDA and (operators := sorted(set(self._needing_cudnn()))):
            yield f"The model needs cuDNN, for {', '.join(operators)}. onnxruntime-gpu installs it only as an extra."

    def _needing_cudnn(self) -> Iterator[str]:
        for usage in self._usages:
            is_limited = any("cudnn" in place.faults for place in self._kernel.placements(usage.use))
            if is_limited and not self._on_device.isdisjoint(usage.nodes):
                yield usage.use.op
