"""A real model, from its checkpoint to each consumer."""

import shutil
import sys

import pytest
from support import require_modules, run
from support.consumers import arranged_for_transformers_js, genai_tokens, optimum_model, optimum_tokens, transformers_js
from support.web_page import Page

import gqa_fuser
from gqa_fuser import Options

pytestmark = pytest.mark.xdist_group("smollm2")
TEXTS = ["The capital of France is", "Once"]


@pytest.fixture(scope="module")
def export(checkpoint, tmp_path_factory):
    require_modules("optimum")
    from optimum.exporters.onnx import main_export

    folder = tmp_path_factory.mktemp("smollm2")
    main_export(str(checkpoint), folder, task="text-generation-with-past", do_validation=False)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def tokenizer(export):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(export)


@pytest.fixture
def out(tmp_path):
    """pytest keeps its folders, and these hold half a gigabyte each."""
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


def test_optimum_generates_the_same_tokens(export, tokenizer, out):
    report = gqa_fuser.fuse(export, out).report
    assert report.ok and report.fused == 30 and report.nodes_after < report.nodes_before / 5
    assert {(a.heads, a.kv_heads, a.head_size) for a in (layer.attention for layer in report.layers)} == {(9, 3, 64)}
    prompts = tokenizer(TEXTS).input_ids
    before, after = optimum_model(export), optimum_model(out)
    for batch in (prompts[:1], prompts):
        tokens = optimum_tokens(after, batch, 20)
        assert tokens == optimum_tokens(before, batch, 20) and "Paris" in tokenizer.decode(tokens[0])


def test_genai_generates_the_model_builders_tokens(export, tokenizer, checkpoint, transformers_5, out):
    require_modules("onnxruntime_genai")
    import onnxruntime_genai as og

    report = gqa_fuser.fuse(export, out, Options(layout="genai")).report
    assert report.shared_buffer and not report.warnings
    built = out.with_name("built")
    words = ["-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", built, "-c", out.with_name("cache")]
    run(sys.executable, *words, "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false", env=transformers_5)
    prompts = tokenizer(TEXTS).input_ids
    assert og.Tokenizer(og.Model(str(out))).encode(TEXTS[0]).tolist() == prompts[0]
    for batch in (prompts[:1], prompts):
        tokens = genai_tokens(out, batch, 20)
        assert tokens == genai_tokens(built, batch, 20) and "Paris" in tokenizer.decode(tokens[0])


@pytest.fixture(scope="module")
def web(export, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    report = gqa_fuser.fuse(export, folder, Options(layout="transformers.js", precision="all")).report
    assert report.ok and not report.warnings
    yield folder
    shutil.rmtree(folder)


def test_transformers_js_generates_the_same_text(export, web, out):
    texts = transformers_js(web, TEXTS, 20)
    assert texts == transformers_js(arranged_for_transformers_js(export, out), TEXTS, 20) and "Paris" in texts[0]


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ({}, "model_quantized.onnx"),
        ({"dtype": "fp32"}, "model.onnx"),
        ({"dtype": "q4"}, "model_q4.onnx"),
        ({"dtype": "q4", "device": "webgpu"}, "model_q4.onnx"),
    ],
)
def test_a_page_gets_an_answer_to_a_chat_message(web, options, file):
    with Page() as page:
        assert "Paris" in page.run(web, "chat", "What is the capital of France?", 7, **options)
        assert page.opened == [file]
    assert (web / "onnx/model_q4.onnx").stat().st_size < 100e6
