"""`inspect`, `verify`, `dims` and `bench` on a folder with several graphs."""

import shutil

import onnx
import pytest
from support import command, contents, fixture, folder_fixture

import gqa_fuser
from gqa_fuser import Options, UsageError


def test_inspect_has_a_row_for_each_graph(published):
    done = command("inspect", published)
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and rows[:4] == [
        "Can fuse 2 of 2 decoders for cpu.",
        "onnx/encoder.onnx: copy, since it is an encoder",
        "onnx/model.onnx: fuse 2 of 2 attention layers",
        "onnx/model_q4.onnx: fuse 2 of 2 attention layers",
    ]


def test_verify_finds_the_graph_that_is_wrong_or_missing(published, tmp_path):
    gqa_fuser.fuse(published, out := tmp_path / "out", Options(only=("*q4*",), verify=False))
    assert gqa_fuser.verify(published, out).ok
    data = out / "onnx/model.onnx_data"
    data.write_bytes(data.read_bytes()[4:] + bytes(4))
    (out / "onnx/encoder.onnx").unlink()
    report = gqa_fuser.verify(published, out)
    assert not report.ok
    assert [(graph.status, graph.ok) for graph in report.graphs] == [
        ("missing", False),
        ("compared", False),
        ("compared", True),
    ]
    assert gqa_fuser.verify(published, out, only=["*q4*"]).ok


def test_verify_takes_one_model_beside_a_folder(published, tmp_path):
    assert gqa_fuser.verify(published, shutil.copy(published / "onnx/model_q4.onnx", tmp_path)).ok
    with pytest.raises(UsageError, match="several models"):
        gqa_fuser.verify(published, onnx.load(fixture("optimum-llama")))


@pytest.mark.parametrize("name", ["other.onnx", "fused/other.onnx"])
def test_verify_never_compares_a_file_with_itself(name, tmp_path):
    (tmp_path / "fused").mkdir()
    shutil.copy(fixture("optimum-llama"), tmp_path)
    shutil.copy(fixture("optimum-mistral"), tmp_path / name)
    assert not gqa_fuser.verify(tmp_path, tmp_path / name).ok


def test_verify_takes_an_output_inside_the_input_and_misses_no_graph(pair, tmp_path):
    gqa_fuser.fuse(pair, pair / "fused", Options(verify=False))
    assert [graph.status for graph in gqa_fuser.verify(pair, pair / "fused").graphs] == ["compared"] * 2
    (pair / "fused/prefill.onnx").unlink()
    assert [graph.status for graph in gqa_fuser.verify(pair, pair / "fused").graphs] == ["compared", "missing"]


def test_verify_tells_a_copy_with_fixed_sizes(pair, tmp_path):
    out = shutil.copytree(pair, tmp_path / "out")
    model = onnx.load(out / "prefill.onnx")
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].dim_value = 5
    onnx.save(model, out / "prefill.onnx")
    assert [graph.ok for graph in gqa_fuser.verify(pair, out).graphs] == [True, False]


def test_dims_repairs_and_renames_in_each_graph(whisper, tmp_path):
    report = gqa_fuser.dims(whisper, out := tmp_path / "out", rename={"batch_size": "rows"}).report
    assert not report.ok and report.folder == str(out) and contents(out).keys() == contents(whisper).keys()
    for path in out.glob("*.onnx"):
        assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "rows"
    assert gqa_fuser.dims(out).report.ok
    with pytest.raises(UsageError, match="has a dimension 'beams'"):
        gqa_fuser.dims(whisper, rename={"beams": "rows"})


def test_bench_times_the_decoders(published):
    def timed(*models, **options):
        report = gqa_fuser.bench(models, contexts=[4], prompts=[4], rounds=1, **options)
        assert all(timing.median_ms for timing in report.timings)
        return [name.rpartition("/")[2] for name in report.load_seconds]

    assert timed(published) == ["model.onnx", "model_q4.onnx"]
    assert timed(published, only=["*q4*"]) == ["model_q4.onnx"]
    assert timed(folder_fixture("optimum-whisper")) == ["decoder_model_merged.onnx"]


def test_a_graphs_name_stays_text(published):
    shutil.move(published / "onnx/model_q4.onnx", published / "onnx/[red]\x1b[2J\n.onnx")
    for words in (["inspect"], ["dims"], ["fuse", "--no-verify", "-o", published.parent / "out"]):
        done = command(*words, published)
        assert "\x1b" not in done.stdout + done.stderr and "[red]\\x1b[2J\\n.onnx" in done.stdout
