"""Another runtime gives the input's values on what `unfuse` wrote."""

import pytest
from support import fixture
from support.compare import SCENARIOS, logits
from support.decoder import open_session
from support.openvino_session import OpenVinoSession
from support.quantized import CASES, assert_close, case, product, tied

import gqa_fuser


@pytest.mark.parametrize("name", CASES)
def test_each_form_of_quantized_weights(name, tmp_path):
    given = case(name)
    gqa_fuser.unfuse(given.model, path := tmp_path / "m.onnx", verify=False)
    assert_close(OpenVinoSession(path).run(None, given.feeds)[0], given.expected)


@pytest.mark.parametrize("make", [product, tied])
@pytest.mark.parametrize("options", [{}, {"zeros": "packed"}, {"bits": 8}, {"bits": 2}, {"block": 64}], ids=str)
def test_the_form_for_nodes_that_may_round_their_input(make, options, tmp_path):
    given = make(level=4, **options)
    gqa_fuser.unfuse(given.model, path := tmp_path / "m.onnx", verify=False)
    assert_close(OpenVinoSession(path).run(None, given.feeds)[0], given.expected)


@pytest.mark.parametrize(
    ("name", "opset", "tolerance"),
    [
        ("genai-llama", None, 1e-4),
        ("genai-llama", 23, 1e-4),
        ("genai-llama-int4", None, 5e-2),
        ("optimum-llama-q4", None, 1e-4),
    ],
)
def test_a_decoder(name, opset, tolerance, tmp_path):
    """The builder's 4-bit model lets onnxruntime round the activations."""
    gqa_fuser.unfuse(fixture(name), path := tmp_path / "m.onnx", opset=opset, verify=False)
    steps = SCENARIOS["right-padded"]
    assert_close(logits(OpenVinoSession(path), steps), logits(open_session(fixture(name)), steps), tolerance)
