"""What each installed GPU provider's kernel computes in float16, and how fast a fused model is in onnxruntime-genai.

The entries are printed as gqa_fuser/ort/targets.py has them, so a result can be pasted there.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import gpu_kernels
import gpu_speed

import gqa_fuser
from gqa_fuser import UsageError
from gqa_fuser.runtime.session import provider_name

GPU_TARGETS = ("cuda", "dml", "trt-rtx", "webgpu")
PARTS = ("kernels", "forms", "speed")


def installed(names: list[str]) -> dict[str, str]:
    """onnxruntime's name for each target's provider."""
    providers = {}
    for name in names:
        try:
            providers[name] = provider_name(name)
        except UsageError as error:
            print(f"{name}: {error}", file=sys.stderr)
    return providers


def main() -> None:
    features = [name for name in gqa_fuser.targets().features if name in gpu_kernels.PROBES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", action="append", choices=GPU_TARGETS, help="default: each that is installed")
    parser.add_argument("--feature", action="append", choices=features, help="default: all")
    parser.add_argument("--prompt", type=int, default=1100, help="tokens; software adapters are right up to 31")
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--export", type=Path, help="an export folder in place of SmolLM2's")
    parser.add_argument("--builder", type=Path, action="append", help="a builder's folder to race it with")
    parser.add_argument("--tokens", type=int, default=128, help="to decode")
    arguments = parser.parse_args()
    providers = installed(arguments.provider or list(GPU_TARGETS))
    if not providers:
        sys.exit("No GPU provider is installed. See docs/gpu.md.")
    parts = arguments.part or PARTS
    for target, provider in providers.items():
        if "kernels" in parts:
            gpu_kernels.print_entries(target, provider, arguments.feature or features, arguments.prompt)
        if "forms" in parts:
            gpu_kernels.print_forms(target, provider)
        if "speed" in parts:
            gpu_speed.print_speeds(target, arguments.export, arguments.builder, arguments.prompt, arguments.tokens)


if __name__ == "__main__":
    main()
