"""No block reaches a kernel that rejects or misreads it, and what stands in for a missing kernel runs on WebGPU."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import all_nodes, attributes, fixture, op_counts, require, require_modules
from support.decoder import open_session, webgpu_device
from support.small_graphs import distance, small_graph, summary

import gqa_fuser
from gqa_fuser import Options


def quantized(model, **options):
    return gqa_fuser.fuse(model, options=Options(calibrate=False, verify=False, **options))


def product(width):
    return small_graph("y = MatMul(x, w)", {"w": (width, 256)}, f"float[batch, tokens, {width}] x")


@pytest.mark.parametrize(
    ("target", "precision", "width", "wanted", "size", "remark"),
    [
        ("cuda", "int4", 512, 256, 128, "is in blocks of 128, since MatMulNBits on cuda takes no blocks of 256"),
        ("cuda", "int8", 512, 256, 256, None),
        ("webgpu", "int4", 384, 256, 128, "is in blocks of 128, since MatMulNBits on webgpu misreads"),
        ("webgpu", "int8", 384, 256, 128, "misreads"),
        ("webgpu", "int4", 512, 256, 256, None),
        ("cpu", "int4", 384, 256, 256, None),
        ("dml", "int4", 96, 128, 32, "is in blocks of 32"),
        ("dml", "int4", 48, 32, 16, "is in blocks of 16"),
        ("dml", "int4", 40, 32, None, "is unpacked at load"),
    ],
)
def test_a_matrix_gets_the_largest_block_that_the_kernel_reads(target, precision, width, wanted, size, remark):
    result = quantized(product(width), target=target, precision=precision, block_size=wanted)
    sizes = [attributes(node)["block_size"] for node in all_nodes(result.model.graph) if node.op_type == "MatMulNBits"]
    assert sizes == ([size] if size else [])
    assert remark in summary(result) if remark else "1 matrix" not in summary(result)
    assert distance(product(width), result.model) < 0.12


def test_the_devices_of_transformers_js_count(tmp_path):
    options = Options(layout="transformers.js", precision="int4", block_size=256, calibrate=False, verify=False)
    result = gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "out", options)
    assert "in blocks of 128" in summary(result) and "another device" in summary(result)


@pytest.fixture
def _adapter():
    require_modules("onnxruntime_ep_webgpu")
    try:
        webgpu_device()
    except StopIteration:
        require(False, "a WebGPU adapter")


@pytest.mark.xdist_group("webgpu")
@pytest.mark.usefixtures("_adapter")
class TestOnWebGpu:
    @pytest.mark.parametrize(("width", "wanted"), [(384, 256), (640, 256), (192, 128), (40, 32)])
    @pytest.mark.parametrize(("precision", "tolerance"), [("int4", 0.12), ("int8", 0.02)])
    def test_a_prompt_is_right(self, width, wanted, precision, tolerance, tmp_path):
        path = tmp_path / "model.onnx"
        options = Options(target="webgpu", precision=precision, block_size=wanted, calibrate=False, verify=False)
        gqa_fuser.fuse(product(width), path, options)
        assert distance(product(width), path, webgpu=True) < tolerance

    def test_a_tied_table_is_not_copied_in_a_step(self, tmp_path):
        nodes = "e = Gather(w, ids) t = Transpose(w) y = MatMul(e, t)"
        model = small_graph(nodes, {"w": (4000, 64)}, "int64[batch, tokens] ids")
        result = quantized(model, target="portable", precision="int4")
        assert not op_counts(result.model)["GatherBlockQuantized"]
        (path := tmp_path / "model.onnx").write_bytes(result.model.SerializeToString())
        given = {"ids": np.array([[0, 3999, 7]])}
        assert distance(model, path, given, webgpu=True) < 0.15
        session = open_session(path, webgpu=True, profile=tmp_path / "profile")
        session.run(None, given)
        nodes = [
            each["args"] for each in json.loads(Path(session.end_profiling()).read_text()) if each["cat"] == "Node"
        ]
        copied = [int(each["output_size"]) for each in nodes if each["op_name"].startswith("Memcpy")]
        assert max(copied, default=0) <= 3 * 64 * 4
        assert {each["provider"] for each in nodes if each["op_name"] == "MatMulNBits"} == {"WebGpuExecutionProvider"}

    @pytest.mark.parametrize("width", [64, 36, 33])
    @pytest.mark.parametrize(("precision", "tolerance"), [("int4", 0.12), ("int8", 0.02)])
    def test_rows_are_unpacked_rightly(self, width, precision, tolerance, tmp_path):
        model = small_graph("y = Gather(w, ids)", {"w": (51, width)}, "int64[batch, tokens] ids")
        (path := tmp_path / "model.onnx").write_bytes(quantized(model, precision=precision).model.SerializeToString())
        assert distance(model, path, {"ids": np.array([[0, 50, 7], [1, 2, 49]])}, webgpu=True) < tolerance
