"""What is written for CUDA, on that provider. It runs dry, so no value is checked."""

import pytest
from support import cuda, fixture

import gqa_fuser
from gqa_fuser import Options

EXPORT = fixture("optimum-llama-fp16")


@pytest.mark.parametrize("options", [{"guard": False}, {"graph_capture": True}])
def test_without_guards_nothing_is_copied_to_the_host(options, tmp_path):
    cuda.variables()
    options = Options(target="cuda", last_token_logits=True, verify=False, **options)
    assert cuda.decode_step(gqa_fuser.fuse(EXPORT, tmp_path / "out.onnx", options).report.output).copies_to_host == 0
