"""Every file of --precision all runs in transformers.js on each device, and gives there what it gives in Node."""

import functools

import numpy as np
import pytest
from support import fixture, folder_fixture
from support.browser import WebError
from support.consumers import left_padded, transformers_js_task
from support.web_page import Page

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.layouts.dtypes import split_name

pytestmark = pytest.mark.xdist_group("web dtypes")
DEFAULTS = {"wasm": "q8", "webgpu": "fp32", "cpu": "fp32"}
# The relative error against float32, which these random weights make large in 4 bits, and that between two devices.
LOSSES = {"fp32": 1e-3, "fp16": 0.01, "q8": 0.1, "q4": 0.5, "q4f16": 0.5}
BETWEEN_DEVICES = 0.05
FORCED = [4, 9, 11]


def tensors(**arrays):
    return {name: {"type": a.dtype.name, "dims": a.shape, "data": a.ravel().tolist()} for name, a in arrays.items()}


def job(name):
    """The export, the task, its input and its options."""
    ids, mask = map(np.array, left_padded([[5, 17, 33, 9], [23, 7]]))
    if name == "decoder":
        given = {"inputs": tensors(input_ids=ids, attention_mask=mask), "forced": FORCED}
        return fixture("optimum-llama"), "logits", given, {"kind": "AutoModelForCausalLM"}
    if name == "encoder":
        return fixture("optimum-bert"), "forward", tensors(input_ids=ids, attention_mask=mask[:, ::-1]), {}
    sound = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32).round(1)
    given = {"inputs": tensors(inputs=sound), "forced": FORCED, "settings": {"decoder_input_ids": [1]}}
    return folder_fixture("optimum-whisper"), "logits", given, {"kind": "AutoModelForSpeechSeq2Seq"}


@pytest.fixture(scope="module")
def page():
    with Page() as opened:
        yield opened


@pytest.fixture(scope="module", params=["decoder", "encoder", "encoder and decoder"])
def results(request, page, tmp_path_factory):
    """A function from a device and a dtype to the model's outputs."""
    export, task, given, options = job(request.param)
    folder = tmp_path_factory.mktemp("web")
    assert gqa_fuser.fuse(export, folder, Options(layout="transformers.js", precision="all")).report.ok

    @functools.cache
    def run(device, dtype):
        named = None if dtype == DEFAULTS[device] else dtype  # the folder has to choose each device's default
        if device == "cpu":
            return np.array(transformers_js_task(folder, task, given, dtype=named, **options), float)
        found = page.run(folder, task, given, dtype=named, device=None if device == "wasm" else device, **options)
        assert page.opened and {split_name(name)[1].name for name in page.opened} == {dtype}
        return np.array(found, float)

    return run


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("device", DEFAULTS)
@pytest.mark.parametrize("dtype", LOSSES)
def test_each_dtype_runs_on_each_device(results, page, device, dtype):
    if device == "webgpu" and dtype.endswith("16") and not page.has_webgpu_float16:
        with pytest.raises(WebError, match=r"f(p)?16"):  # tests/runtimes has float16 on an adapter that takes it
            results(device, dtype)
        return
    assert error(results(device, dtype), results("cpu", "fp32")) <= LOSSES[dtype]
    assert error(results(device, dtype), results("cpu", dtype)) <= min(LOSSES[dtype], BETWEEN_DEVICES)
