"""Questions to the target table."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.errors import UsageError
from gqa_fuser.ort.releases import OLDEST, Version, parse_version, show
from gqa_fuser.ort.targets import CPU, FEATURES, INTEGERS_ON_DEVICE, TARGETS, Feature
from gqa_fuser.report import Target

_EFFECTS = {
    "error": "rejects",
    "ignored": "silently ignores",
    "wrong": "gives wrong results with",
    "unknown": "is not known to be right with",
}


@dataclass(frozen=True)
class Kernel:
    """A target in one release, or without `version` in the newest."""

    target: Target
    version: Version | None

    def status(self, feature: Feature) -> str:
        support = self.target.features[feature]
        if self.version and self.version < self.since(feature):
            return support.before
        return support.status

    def can(self, *features: Feature) -> bool:
        return all(self.status(feature) == "right" for feature in features)

    def accepts(self, feature: Feature) -> bool:
        """As `can`. But the CPU provider runs no bfloat16 model at all, so there it stands for any provider."""
        return self.can(feature) or (feature is Feature.BFLOAT16 and self.target is CPU)

    @property
    def has_integers_on_device(self) -> bool:
        return any(self.target is target for target in INTEGERS_ON_DEVICE)

    def since(self, feature: Feature) -> Version:
        since = self.target.features[feature].since
        return parse_version(since) if since else OLDEST

    def why_not(self, feature: Feature) -> str:
        release = f" in onnxruntime {show(self.version)}" if self.version else ""
        return f"{self.target.name}{release} {_EFFECTS[self.status(feature)]} {FEATURES[feature]}"


def find_target(name: str) -> Target:
    """By its own name, or by onnxruntime's for its provider."""
    for target in TARGETS:
        if _short(name) in (target.name, _short(target.provider or target.name)):
            return target
    raise UsageError(f"There is no target '{name}'. Choose one of: {', '.join(target.name for target in TARGETS)}.")


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
