"""Run onnxruntime's own optimizer and quantizers on real exports, and unfuse what they write."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support import fixture, folder_fixture, op_counts, require_modules
from support.decoder import open_session
from support.openvino_session import OpenVinoSession
from support.quantized import assert_close
from support.standard import assert_standard

import gqa_fuser
from gqa_fuser.verification import reduced_model

pytestmark = pytest.mark.filterwarnings("ignore")  # those of the tools
BERT_FEEDS = {
    "input_ids": np.arange(3, 19).reshape(2, 8),
    "attention_mask": np.array([[1] * 8, [1] * 5 + [0] * 3]),
    "token_type_ids": np.arange(16).reshape(2, 8) % 2,
}


def optimized(path, kind, output, level=0):
    require_modules("torch")
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(path), kind, opt_level=level).save_model_to_file(str(output))
    return output


def in_8_bits(path):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers import optimizer

    quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options={"DefaultTensorType": 1})
    optimizer.optimize_by_onnxruntime(str(path), opt_level=2, optimized_model_path=str(path))


def in_4_bits(path):
    require_modules("onnx_ir")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def as_it_is(path):
    pass


@pytest.mark.parametrize(
    ("export", "kind", "quantize", "written"),
    [
        (fixture("optimum-bert"), "bert", as_it_is, "EmbedLayerNormalization Attention BiasGelu"),
        (fixture("optimum-bert"), "bert", in_8_bits, "QEmbedLayerNormalization QAttention DynamicQuantizeMatMul"),
        (fixture("optimum-bert"), "bert", in_4_bits, "EmbedLayerNormalization MatMulNBits"),
        (fixture("torchscript-gpt2-ortattention"), "gpt2", in_8_bits, "EmbedLayerNormalization QAttention FastGelu"),
        (fixture("optimum1x-llama"), "gpt2", in_8_bits, "MatMulIntegerToFloat QuickGelu"),
        (fixture("optimum1x-llama"), "gpt2", in_4_bits, "GatherBlockQuantized MatMulNBits"),
        (folder_fixture("optimum-whisper") / "encoder_model.onnx", "bart", in_4_bits, "MatMulNBits Gelu"),
        (folder_fixture("optimum-whisper") / "decoder_with_past_model.onnx", "bart", in_4_bits, "GatherBlockQuantized"),
    ],
    ids=lambda each: each.parent.name if isinstance(each, Path) else None,
)
def test_only_standard_operators_remain(export, kind, quantize, written, tmp_path, monkeypatch):
    quantize(path := optimized(export, kind, tmp_path / "in.onnx"))
    assert set(written.split()) <= op_counts(onnx.load(path)).keys()
    result = gqa_fuser.unfuse(path)
    assert result.report.ok and result.report.final_run.provider
    assert_standard(result.model)
    monkeypatch.setattr(reduced_model, "_MOST_AS_IT_IS", 0)
    report = gqa_fuser.unfuse(path).report
    assert report.ok and "narrow weights" in report.verification


@pytest.mark.parametrize(("quantize", "tolerance"), [(as_it_is, 1e-4), (in_4_bits, 1e-4), (in_8_bits, 3e-2)])
def test_openvino_runs_an_optimized_bert(quantize, tolerance, tmp_path):
    quantize(path := optimized(fixture("optimum-bert"), "bert", tmp_path / "in.onnx"))
    gqa_fuser.unfuse(path, out := tmp_path / "out.onnx", verify=False)
    assert_close(OpenVinoSession(out).run(None, BERT_FEEDS)[0], open_session(path).run(None, BERT_FEEDS)[0], tolerance)
