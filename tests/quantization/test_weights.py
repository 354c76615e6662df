"""`--precision int4` and `int8`."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import all_nodes, attributes, command, fixture, op_counts, require_modules
from support.caches import Custom
from support.consumers import genai_tokens, plain_tokens
from support.decoder import open_session
from support.genai import NO_END, PROMPTS, copy_of, packaged
from support.synthetic import VOCABULARY, save

import gqa_fuser
from gqa_fuser import InputError, Options, UsageError
from gqa_fuser.quantization.blocks import Inputs, quantize

LLAMA = fixture("optimum-llama")
WIDTH = 32  # a whole block


def restored(packed, scales, width, bits, folder):
    """The matrix as onnxruntime reads it."""
    sizes = {"K": width, "N": len(packed), "bits": bits, "block_size": packed.shape[2] * 8 // bits}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    graph = helper.make_graph(
        [node], "one", *ends, [numpy_helper.from_array(packed, "w"), numpy_helper.from_array(scales, "s")]
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return open_session(save(model, folder)).run(None, {"x": np.eye(width, dtype=np.float32)})[0].T


@pytest.mark.parametrize(("bits", "width", "block_size"), [(4, 96, 32), (4, 40, 16), (8, 96, 32)])
def test_the_kernel_reads_it_and_the_search_beats_plain_rounding(bits, width, block_size, tmp_path):
    weights = np.random.default_rng(0).standard_normal((50, width), np.float32)
    weights[3] = 0
    found = restored(*quantize(weights, Inputs(), bits, block_size, TensorProto.FLOAT), width, bits, tmp_path)
    blocks = np.pad(weights, [(0, 0), (0, -width % block_size)]).reshape(-1, block_size)
    steps = np.abs(blocks).max(axis=1, keepdims=True).clip(1e-9) / (2 ** (bits - 1) - 1)
    assert np.square(found - weights).sum() < np.square(np.rint(blocks / steps) * steps - blocks).sum()
    assert not found[3].any()


def test_channels_that_matter_get_smaller_errors(tmp_path):
    weights = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    importance = np.where(np.arange(64) % 32 == 0, 1000.0, 1.0)
    errors = np.square(
        restored(*quantize(weights, Inputs(importance), 4, 32, TensorProto.FLOAT), 64, 4, tmp_path) - weights
    )
    assert errors[:, ::32].mean() < errors.mean() / 10


class Tied(Custom):
    """The head is a transposed copy of the embedding, less `flaw` in its last entry."""

    def __init__(self, flaw=0.0):
        super().__init__()
        self.flaw = flaw

    def embed(self):
        self.table = self.random.normal(0, 0.2, (VOCABULARY, WIDTH))
        self.ids = self.input("input_ids", TensorProto.INT64, [self.B, self.S])
        return self.op("Gather", self.table, self.ids)

    def matrix(self, rows, columns):
        if (rows, columns) != (WIDTH, VOCABULARY):
            return super().matrix(rows, columns)
        head = self.table.T.copy()
        head[-1, -1] -= self.flaw
        return head


@pytest.mark.parametrize(("flaw", "copies"), [(0.0, 1), (1e-3, 2)])
@pytest.mark.parametrize(("target", "operators"), [("cpu", 0), ("cuda", 1)])
def test_a_tied_embedding_is_stored_once(flaw, copies, target, operators, monkeypatch):
    for module in ("support.synthetic", "support.caches"):
        monkeypatch.setattr(f"{module}.HIDDEN", WIDTH)
    result = gqa_fuser.fuse(Tied(flaw).model(), options=Options(precision="int8", target=target))
    packed = [each for each in result.model.graph.initializer if each.data_type == TensorProto.UINT8]
    assert len(packed) - op_counts(result.model)["MatMulNBits"] == copies - 1
    assert op_counts(result.model)["GatherBlockQuantized"] == operators
    assert result.report.loss.divergence < 1e-2


@pytest.mark.parametrize(
    "name", ["optimum1x-gpt_bigcode", "optimum116-llama-merged", "genai-llama", "optimum-llama-fp16"]
)
def test_every_product_with_weights_is_quantized(name):
    result = gqa_fuser.fuse(fixture(name), options=Options(precision="int8", block_size=16))
    counts = op_counts(result.model)
    assert counts["MatMulNBits"] >= 9 and not counts["Gemm"] and 0 < result.report.loss.divergence < 1e-2


def test_it_chats_in_genai_and_is_the_same_each_time(tmp_path):
    options = {"precision": "int4", "eos_token_id": NO_END}
    report, _ = packaged(LLAMA, tmp_path / "first", **options)
    again, _ = packaged(LLAMA, tmp_path / "again", **options)
    assert onnx.load(report.output) == onnx.load(again.output)
    assert genai_tokens(tmp_path / "first", PROMPTS[:1], 8) == [plain_tokens(report.output, PROMPTS[0], 8)]


@pytest.mark.parametrize(
    ("target", "dtype", "level"), [("cpu", TensorProto.FLOAT, 4), ("cuda", TensorProto.FLOAT16, None)]
)
def test_it_has_the_targets_type_and_accuracy_level(target, dtype, level):
    model = gqa_fuser.fuse(LLAMA, options=Options(precision="int4", target=target, verify=False)).model
    products = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    assert {attributes(node).get("accuracy_level") for node in products} == {level}
    assert model.graph.output[0].type.tensor_type.elem_type == dtype


@pytest.mark.parametrize(
    ("globs", "left"), [(("*lm_head*",), 1), (("*/layers.0/self_attn/k_proj/*", "*down_proj*"), 3)]
)
def test_exclusions_go_by_the_exports_names(globs, left):
    options = Options(precision="int4", exclude=globs, verify=False, calibrate=False, padding="right")
    assert op_counts(gqa_fuser.fuse(LLAMA, options=options).model)["MatMul"] == left


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int2"}, "is fp16, bf16, int8, int4"),
        ({"precision": "int4", "block_size": 24}, "is one of 16, 32"),
        ({"precision": "fp16", "block_size": 32}, "needs --precision int4"),
        ({"exclude": ("*",)}, "needs --precision"),
        ({"precision": "int4", "exclude": ("nothing",)}, "matches no node or weight"),
        ({"precision": "int4", "target": "trt-rtx"}, "is not known to be right"),
        ({"precision": "int4", "calibration": "text.txt"}, "tokenizer.json"),
        ({"precision": "int4", "calibration": "text.txt", "calibrate": False}, "--no-calibrate is given"),
    ],
)
def test_usage_errors(options, message):
    with pytest.raises(UsageError, match=message):
        gqa_fuser.fuse(LLAMA, options=Options(verify=False, **options))


def test_a_model_that_cannot_generate_is_not_calibrated():
    report = gqa_fuser.fuse(fixture("dynamo-llama-embeds"), options=Options(precision="int8")).report
    assert "not calibrated" in report.passes[-1].summary[0] and report.loss.text == "random"


@pytest.fixture
def with_a_tokenizer(tmp_path):
    require_modules("tokenizers")
    words = {str(number): number for number in range(100)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "0"}
    return copy_of(
        "optimum-llama", tmp_path / "in", tokenizer={"model": model, "pre_tokenizer": {"type": "Whitespace"}}
    )


def test_the_users_text(with_a_tokenizer, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("\ufeff5 6 7 8 9\r\n\r\n10 11 12\n", encoding="utf-8")
    with pytest.raises(InputError, match="64 tokens or more, and the text has 8"):
        gqa_fuser.fuse(with_a_tokenizer, options=Options(precision="int4", calibration=text))
    text.write_text("\ufeff" + "5 6 7 8 9 " * 13 + "\r\n\r\n10 11 12\n", encoding="utf-8")
    report = gqa_fuser.fuse(
        with_a_tokenizer, out := tmp_path / "out", Options(precision="int4", calibration=text)
    ).report
    assert "calibrated on 64 tokens" in report.passes[-1].summary[0]
    loss = gqa_fuser.verify(with_a_tokenizer, out, lossy=True, prompts=text).loss
    assert (loss.tokens, loss.text) == (68, "given") and loss.divergence > 0
    for content, message in ((b" \n", "has no text"), (b"\xff\xfe5", "is not UTF-8")):
        text.write_bytes(content)
        with pytest.raises(InputError, match=message):
            gqa_fuser.verify(with_a_tokenizer, out, lossy=True, prompts=text)


def test_verify_measures_what_fuse_did_and_has_a_threshold(tmp_path):
    options = Options(precision="int4", last_token_logits=True)
    loss = gqa_fuser.fuse(LLAMA, out := tmp_path / "out.onnx", options).report.loss
    done = command("verify", LLAMA, out, "--lossy", "--max-divergence", loss.divergence / 2, "--json")
    assert done.returncode == 1 and json.loads(done.stdout)["loss"]["divergence"] == pytest.approx(
        loss.divergence, 1e-2
    )
    assert gqa_fuser.verify(LLAMA, out, lossy=True, max_divergence=2 * loss.divergence).ok
    assert gqa_fuser.verify(LLAMA, LLAMA, lossy=True).loss.divergence < 1e-9


def test_a_tied_table_beside_learned_positions(tmp_path):
    report = gqa_fuser.fuse(fixture("optimum-gpt_neo"), tmp_path / "out", Options(precision="int8")).report
    assert "the tied embedding among them" in report.passes[-1].summary[0] and report.loss.divergence < 1e-2
    with pytest.raises(Exception, match="out of data bounds"):
        plain_tokens(report.output, [3, 5000], 1)


@pytest.mark.parametrize("order", [("fp16", "int8"), ("int8", "fp16")])
def test_a_merged_decoder_in_half_precision_runs_as_it_is_written(order, tmp_path):
    source = fixture("optimum116-llama-merged")
    for precision in order:
        source = gqa_fuser.fuse(source, tmp_path / f"{precision}.onnx", Options(precision=precision)).report.output
    model = onnx.load(source)
    assert gqa_fuser.verify(fixture("optimum116-llama-merged"), model, lossy=True, max_divergence=0.02).ok
    assert not any(attributes(node).get("accuracy_level") for node in all_nodes(model.graph))


def test_a_table_that_is_unpacked_at_load_still_shows_which_input_has_the_positions(tmp_path):
    first = gqa_fuser.fuse(fixture("optimum-gpt_neo"), tmp_path / "first.onnx", Options(precision="int4")).report.output
    again = gqa_fuser.fuse(first, tmp_path / "again.onnx", Options(packed_qkv=False)).report.output
    assert gqa_fuser.verify(first, again).ok
    report = gqa_fuser.fuse(again, tmp_path / "genai", Options(layout="genai", eos_token_id=NO_END, max_positions=999))
    assert json.loads((tmp_path / "genai/genai_config.json").read_text())["model"]["context_length"] == 160
    assert report.report.ok
