"""What the lossy passes have in common."""

from __future__ import annotations

from dataclasses import replace

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder, Pass, Request
from gqa_fuser.options import Options
from gqa_fuser.quantization.calibration import Samples
from gqa_fuser.report import FuseReport
from gqa_fuser.runtime.kernel import Kernel, find_target
from gqa_fuser.runtime.releases import OLDEST, Version, parse_version, show
from gqa_fuser.runtime.targets import Feature


def kernel_of(options: Options) -> Kernel:
    return Kernel(find_target(options.target), parse_version(options.ort_version) if options.ort_version else None)


def require_feature(options: Options, feature: Feature, option: str) -> None:
    if not kernel_of(options).can(feature):
        raise UsageError(f"{option} cannot be used: {kernel_of(options).why_not(feature)}.")


class LossyPass(Pass):
    """These run after the fusion has been verified. What they lose is measured once, for all of them."""

    def __init__(self, subject: Decoder, request: Request, samples: Samples) -> None:
        super().__init__(subject, request)
        self.samples = samples
        self.kernel = kernel_of(request.options)
        self._oldest: Version = OLDEST

    def uses(self, model: Model, *features: Feature) -> Model:
        """The new model, whose record now names a release that has these features."""
        own = self.subject.facts.fusion
        before = parse_version(own.oldest_onnxruntime) if own and own.oldest_onnxruntime else OLDEST
        self._oldest = max([before, *map(self.kernel.since, features)])
        return model.annotated(oldest_onnxruntime=show(self._oldest))

    def check(self, rewritten: Decoder) -> None:
        """Nothing is exact here, unless a pass says so."""

    def report(self, report: FuseReport) -> FuseReport:
        before = parse_version(report.oldest_onnxruntime) if report.oldest_onnxruntime else OLDEST
        return replace(super().report(report), oldest_onnxruntime=show(max(before, self._oldest)))
