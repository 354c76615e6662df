"""Whether the fused SmolLM2-135M gives the export's greedy tokens in Chromium, on both WebGPU kernels.

Needs Chromium, and GQA_FUSER_ORT_WEB as .ci/runtimes.sh sets it.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from common import exported
from support import browser
from support.consumers import greedy_tokens, plain_tokens

import gqa_fuser

PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"
COUNT, RELEASE = 12, "1.31.1"


def main() -> None:
    if not (browser.chromium() and browser.web_package(RELEASE)):
        sys.exit(__doc__)
    export, agree = exported("smollm2"), True
    print("CPU, unfused:", expected := plain_tokens(export, PROMPT, COUNT))
    for kernel, target in (("jsep", "webgpu-jsep"), ("native", "webgpu")):
        with tempfile.TemporaryDirectory() as folder, browser.Browser(kernel, RELEASE) as chromium:
            gqa_fuser.fuse(export, path := Path(folder, "model.onnx"), gqa_fuser.Options(target=target))
            tokens = greedy_tokens(session := chromium.open(path), PROMPT, COUNT)
            shaders = sum(count for name, count in session.dispatched.items() if "Attention" in name)
            print(f"{target}:", tokens, f"with {shaders} attention shaders a step", flush=True)
            agree &= tokens == expected and shaders > 0
    sys.exit(None if agree else "The tokens differ, or attention did not run on WebGPU.")


if __name__ == "__main__":
    main()
