"""The model builder's 4-bit SmolLM2 becomes standard ONNX of the same size, and still writes the same text."""

import shutil
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import op_counts, require_modules, run
from support.consumers import genai_tokens
from support.decoder import Decoder, Step, open_session
from support.openvino_session import OpenVinoSession

import gqa_fuser

pytestmark = pytest.mark.xdist_group("unfused smollm2")
PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"
COUNTING = [33, 28, 216, 34, 28, 216, 35, 28, 216, 36, 28]  # "1, 2, 3, 4,", which leaves no doubt of what follows
NEW = 24


@pytest.fixture(scope="module")
def folders(checkpoint, transformers_5, tmp_path_factory):
    """The builder's, and the unfused one."""
    require_modules("onnxruntime_genai")
    root = tmp_path_factory.mktemp("unfused")
    built, out = root / "built", root / "out"
    words = ["-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", built, "-c", root / "cache"]
    run(sys.executable, *words, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false", env=transformers_5)
    assert gqa_fuser.unfuse(built, out).report.ok
    yield built, out
    shutil.rmtree(root)


def greedy(session):
    decoder = Decoder(session, 64)
    decoder.reset(1)
    tokens = list(PROMPT)
    for _ in range(NEW):
        positions = np.arange(decoder.seen, len(tokens))[None]
        step = Step(np.array([tokens[decoder.seen :]]), np.ones((1, len(tokens))), positions)
        tokens.append(int(decoder.run(step)[0, -1].argmax()))
    return tokens


def test_it_keeps_its_size(folders):
    before, after = (sum(path.stat().st_size for path in folder.glob("model.onnx*")) for folder in folders)
    counts = op_counts(onnx.load(folders[1] / "model.onnx", load_external_data=False))
    assert after < 1.02 * before and counts["DequantizeLinear"] == 151


@pytest.fixture(scope="module")
def expected(folders):
    """The builder's tokens with no activation rounded. With that rounding, near ties fall either way in any model."""
    exact = onnx.load(folders[0] / "model.onnx")
    for level in (each for node in exact.graph.node for each in node.attribute if each.name == "accuracy_level"):
        level.i = 0
    return greedy(open_session(exact.SerializeToString()))


def test_onnxruntime_gives_the_same_tokens(folders, expected):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "0")
    assert greedy(ort.InferenceSession(folders[1] / "model.onnx", options)) == expected


def test_openvino_gives_the_same_tokens(folders, expected):
    assert greedy(OpenVinoSession(folders[1] / "model.onnx")) == expected


def test_genai_still_runs_the_folder(folders):
    built, out = folders
    assert genai_tokens(out, [COUNTING], 6) == genai_tokens(built, [COUNTING], 6)
