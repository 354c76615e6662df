"""onnxruntime-gpu's own CUDA provider, run dry: over the stand-in of stand_in.c, with no GPU and no cuDNN.

Loading, optimizers, placement and launches are real. No kernel computes anything, so every value is zero.
"""

import atexit
import functools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support import require
from support.decoder import Decoder, script
from support.remote_session import CUDA, Runtime

OLDEST, NEWEST = "1.20.2", "1.32.0"
FIRST_WITHOUT_CUDNN = "1.28.0"  # earlier releases link it, and get a stand-in for it too


def variables(release=NEWEST):
    """The environment in which `import onnxruntime` gives that release of the GPU package."""
    folder = Path(os.environ.get("GQA_FUSER_DRY_CUDA", ""), release)
    require((folder / "lib").is_dir(), f"onnxruntime-gpu {release} in GQA_FUSER_DRY_CUDA")
    return {"PYTHONPATH": str(folder / "python"), "LD_LIBRARY_PATH": str(folder / "lib")}


@functools.cache
def _runtime(release):
    runtime = Runtime(**variables(release))
    atexit.register(runtime.__exit__, None, None, None)
    return runtime


def open_session(path, release=NEWEST, capture=False, folds=True):
    """It lasts until the next is opened in that release. With `capture`, it fails unless the graph can be captured."""
    return _runtime(release).open(path, CUDA, folds, enable_cuda_graph=int(capture))


def decode_step(path, release=NEWEST):
    """The `launches`, `copies_to_host` and `copies_to_device` of one token after five, with all inputs on the device.

    The launches are of onnxruntime's own kernels. Products go to cuBLAS, and are not counted.
    """
    session = open_session(path, release)
    model = Decoder(session, head_dim=16)  # the model builder leaves it open
    model.reset(1, capacity=5)
    _, step = script(np.ones((1, 5), np.int64), [1])
    session.run_bound(model.feeds(step), {}, times=2)  # the first run also prepares the weights
    return SimpleNamespace(**session.runtime.call("counts"))
