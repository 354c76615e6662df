"""What a decode step costs on the CUDA provider. It runs dry, so no value is checked there."""

import onnx
import pytest
from support import cuda, fixture
from support.genai import NO_END
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options

GENAI = {"layout": "genai", "eos_token_id": NO_END}
LLAMA = "optimum-llama"


def for_cuda(source, folder, **options):
    source = fixture(source) if isinstance(source, str) else source
    options = Options(target="cuda", precision="fp16", calibrate=False, verify=False, **options)
    return gqa_fuser.fuse(source, folder / ("out" if options.layout else "out.onnx"), options).report.output


@pytest.mark.parametrize(
    ("name", "options", "launches", "copies"),
    [
        (LLAMA, GENAI, 30, 1),
        (LLAMA, GENAI | {"ort_version": "1.28"}, 27, 1),
        (LLAMA, GENAI | {"last_token_logits": True}, 40, 1),
        (LLAMA, GENAI | {"guard": False}, 21, 0),
        (LLAMA, {"shared_buffer": True, "padding": "right"}, 43, 1),
        (LLAMA, {"shared_buffer": True}, 59, 1),
        (LLAMA, {}, 87, 1),
        ("optimum-mistral", GENAI, 39, 1),
    ],
)
def test_the_launches_and_copies_of_two_layers(name, options, launches, copies, tmp_path):
    cuda.variables()
    step = cuda.decode_step(for_cuda(name, tmp_path, **options))
    assert 0 < step.launches <= launches and step.copies_to_host == copies


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("recent/dynamo-gemma4", {}),  # two kinds of layer, each with guards of its own
        ("dynamo-phi3-longrope", GENAI),  # an If needs its condition too
        (build(Variant(position_ids=False)), GENAI),  # the layout adds a guard
        (LLAMA, {"do_rotary": False}),  # a guard comes before the table is read
    ],
)
def test_one_copy_serves_all_guards(source, options, tmp_path):
    cuda.variables()
    assert cuda.decode_step(for_cuda(source, tmp_path, **options)).copies_to_host == 1


@pytest.mark.parametrize("options", [{"guard": False}, {"graph_capture": True}])
def test_without_guards_nothing_is_copied_to_the_host(options, tmp_path):
    cuda.variables()
    assert cuda.decode_step(for_cuda(LLAMA, tmp_path, last_token_logits=True, **options)).copies_to_host == 0


def test_each_guard_that_is_written_for_the_cpu_has_a_copy_of_its_own(tmp_path):
    cuda.variables()
    options = Options(padding="right", verify=False)
    written = gqa_fuser.fuse(fixture("optimum-llama-fp16"), tmp_path / "out.onnx", options).report.output
    assert cuda.decode_step(written).copies_to_host > 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-mistral", GENAI | {"last_token_logits": True}),
        (LLAMA, {"last_token_logits": True, "skip_padding": True}),
        ("recent/dynamo-llama-static", {}),
    ],
)
def test_no_new_node_needs_cudnn(name, options, tmp_path):
    nodes = onnx.load(for_cuda(name, tmp_path, **options)).graph.node
    ours = {node.op_type for node in nodes if node.name.startswith("gqa_fuser")}
    assert "ReduceSum" in ours and ours.isdisjoint({"ReduceMax", "ReduceMin"})


def copies_in(path):
    return sum(node.op_type == "ConstantOfShape" and "host" in node.name for node in onnx.load(path).graph.node)


def test_the_copy_is_taken_out_for_another_target_and_not_doubled(tmp_path):
    first = for_cuda(build(Variant(position_ids=False)), tmp_path, **GENAI)
    again = gqa_fuser.fuse(tmp_path / "out", tmp_path / "again", Options(verify=False)).report
    on_cpu = gqa_fuser.fuse(tmp_path / "out", tmp_path / "cpu", Options(target="cpu")).report
    assert [copies_in(each) for each in (first, again.output, on_cpu.output)] == [1, 1, 0]
    assert {layer.status for layer in again.layers} == {"kept"} and on_cpu.ok
