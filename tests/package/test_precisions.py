"""--precision reaches every graph of a folder, and a file's name tells what is in it."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import command, contents, fixture, folder_fixture, op_counts, save_external
from support.decoder import open_session

import gqa_fuser
from gqa_fuser import Options, UsageError, VerificationError, pipeline
from gqa_fuser.quantization.half import HalfPass
from gqa_fuser.verification.samples.sampler import Sampler

QUICK = {"verify": False, "calibrate": False}
WEB = {"layout": "transformers.js"}
SUFFIXES = {"fp32": "", "fp16": "_fp16", "q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16"}


def fused(source, out, precision, force=False, **options):
    return gqa_fuser.fuse(source, out, Options(precision=precision, **QUICK | options), force=force).report


def statuses(report):
    return {graph.name: graph.status for graph in report.graphs}


def models(folder):
    return sorted(name for name in contents(folder) if name.endswith(".onnx"))


def dtype_inside(path):
    """The dtype that a file's nodes and weights show."""
    model = onnx.load(path)
    counts = op_counts(model)
    casts = {each.i for node in model.graph.node if node.op_type == "Cast" for each in node.attribute}
    outputs = {value.type.tensor_type.elem_type for value in model.graph.output}
    is_half = TensorProto.FLOAT16 in casts | outputs
    if counts["MatMulNBits"]:
        return "q4f16" if is_half else "q4"
    return "q8" if counts["MatMulIntegerToFloat"] else "fp16" if is_half else "fp32"


def save_without_weights(path):
    """A graph that only reorders its input, as one that prepares an image may."""
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4, 4])] for name in ("x", "y")]
    graph = helper.make_graph([helper.make_node("Transpose", ["x"], ["y"], perm=[0, 2, 1])], "prepare", *ends)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """The result of --precision all on a Whisper folder, with every check."""
    out = tmp_path_factory.mktemp("all") / "web"
    return gqa_fuser.fuse(folder_fixture("optimum-whisper"), out, Options(precision="all", **WEB)), out


def test_all_writes_five_dtypes_of_each_graph_that_the_library_loads(everything):
    result, out = everything
    stems = ("decoder_model_merged", "encoder_model")
    expected = {f"onnx/{stem}{suffix}.onnx": dtype for stem in stems for dtype, suffix in SUFFIXES.items()}
    assert {name: dtype_inside(out / name) for name in models(out)} == expected
    assert result.report.ok and statuses(result.report) == {
        "decoder_model.onnx": "omitted",
        "decoder_model_merged.onnx": "rewritten",
        "decoder_with_past_model.onnx": "omitted",
        "encoder_model.onnx": "converted",
    }
    assert result.report.output == str(out / "onnx/decoder_model_merged.onnx")
    assert op_counts(result.model) == op_counts(onnx.load(result.report.output))


def test_the_report_has_each_file_with_its_size_and_loss(everything):
    result, out = everything
    report = json.loads(json.dumps(result.report.to_dict()))
    assert [file["dtype"] for file in report["files"]] == [*SUFFIXES] * 2
    for file in report["files"]:
        source = folder_fixture("optimum-whisper") / file["graph"]
        path = out / f"onnx/{source.stem}{SUFFIXES[file['dtype']]}.onnx"
        assert (file["path"], file["size"], file["input_size"]) == (
            str(path),
            *(p.stat().st_size for p in (path, source)),
        )
        assert (file["loss"] is None) == (file["dtype"] == "fp32")
        assert file["dtype"] == "fp32" or file["final_run"]["provider"]
    for own in (report["files"][1:4], report["files"][6:9]):
        fp16, q8, q4 = (file["loss"]["divergence"] for file in own)
        assert fp16 < q8 < q4
    assert report["dtypes"] == {"available": [*SUFFIXES], "defaults": {"wasm": "q8", "webgpu": "fp32", "cpu": "fp32"}}


def test_the_summary_of_ten_files_is_short(everything):
    lines = str(everything[0].report).splitlines()
    assert len(lines) <= 16 and max(map(len, lines)) <= 80
    assert ["dtype", *SUFFIXES] in [line.split() for line in lines]
    assert "Default dtype: q8 on wasm; fp32 on WebGPU and Node." in " ".join(lines) and "Left unfused" not in str(lines)
    details = "\n".join(gqa_fuser.text.fuse_details(everything[0].report))
    assert "encoder_model_q4f16.onnx" in details and "omitted: transformers.js loads decoder_model_merged" in details


def test_all_analyses_and_samples_once_and_equals_the_single_runs(tmp_path, monkeypatch):
    made = []
    for kind in (pipeline.LiftPass, pipeline.ComparePass, Sampler):
        original = kind.__init__
        monkeypatch.setattr(
            kind, "__init__", lambda self, *a, _f=original, **k: (made.append(type(self)), _f(self, *a, **k))[1]
        )
    report = gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "all", Options(precision="all", **WEB)).report
    assert len(made) == len(set(made)) == 3 and str(report).endswith(f"Wrote {tmp_path / 'all'}")
    assert len(str(report).splitlines()) <= 10
    single = gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "q4", Options(precision="int4", **WEB)).report
    (own,) = (file for file in report.files if file.dtype == "q4")
    assert own.loss.divergence == pytest.approx(single.loss.divergence, rel=0.01)
    assert 'dtype "q4"' in str(single) and "Size: " in str(single)


def test_a_failure_in_the_last_precision_leaves_nothing(whisper, tmp_path, monkeypatch):
    def rewrite(self):
        if self.settings.options.precision == "fp16" and self.settings.needs_layers:
            raise VerificationError("It overflows.")
        return original(self)

    original = HalfPass.rewrite
    monkeypatch.setattr(HalfPass, "rewrite", rewrite)
    with pytest.raises(VerificationError, match=r"encoder_model\.onnx: In fp16: It overflows\. To write the others"):
        fused(whisper, tmp_path / "out", "all", **WEB)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_precision_that_does_not_fit_a_graph_is_a_finding(tmp_path, monkeypatch):
    def rewrite(self):
        raise UsageError("It has a Loop.")

    monkeypatch.setattr(HalfPass, "rewrite", rewrite)
    report = fused(fixture("optimum-llama"), tmp_path, "all", **WEB)
    assert not report.ok and report.dtypes.available == ("fp32", "q8", "q4") and len(models(tmp_path)) == 3
    assert "model.onnx was not written in q4f16. It has a Loop." in report.warnings


@pytest.mark.parametrize("name", ["optimum-llama-fp16", "optimum-llama-q4"])
def test_all_starts_from_float32(name, tmp_path):
    with pytest.raises(UsageError, match="starts from float32, and the model is " + name.split("-")[-1]):
        fused(fixture(name), tmp_path / "out", "all", **WEB)


def test_a_plain_folder_keeps_its_names_and_its_encoder_shrinks(whisper, tmp_path):
    save_without_weights(whisper / "prepare.onnx")
    report = fused(whisper, out := tmp_path / "out", "int8", exclude=("*proj_out*",))
    assert report.ok and models(out) == models(whisper) and report.dtypes is None
    assert [statuses(report)[name] for name in ("encoder_model.onnx", "prepare.onnx")] == ["converted", "copied"]
    assert contents(out)["prepare.onnx"] == contents(whisper)["prepare.onnx"]
    assert len(contents(out)["encoder_model.onnx"]) < 0.5 * len(contents(whisper)["encoder_model.onnx"])
    sound = {"input_features": np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)}
    want, got = (open_session(folder / "encoder_model.onnx").run(None, sound)[0] for folder in (whisper, out))
    assert 0 < np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
    with pytest.raises(UsageError, match="matches no node"):
        fused(whisper, tmp_path / "other", "int8", exclude=("*nothing*",))


def test_the_library_finds_a_graph_with_nothing_to_convert(whisper, tmp_path):
    save_without_weights(whisper / "prepare.onnx")
    report = fused(whisper, out := tmp_path / "out", "int4", **WEB)
    assert models(out) == [f"onnx/{stem}_q4.onnx" for stem in ("decoder_model_merged", "encoder_model", "prepare")]
    assert report.ok and statuses(report)["prepare.onnx"] == "copied" and report.dtypes.available == ("q4",)


def test_only_gives_each_graph_its_own_dtype(whisper, tmp_path):
    fused(whisper, out := tmp_path / "out", "int4", only=("*merged*",), **WEB)
    section = json.loads((out / "config.json").read_text())["transformers.js_config"]
    assert section["dtype"] == {"decoder_model_merged": "q4", "encoder_model": "fp32"}
    assert contents(out)["onnx/encoder_model.onnx"] == contents(whisper)["encoder_model.onnx"]


@pytest.mark.parametrize("options", [WEB, {}], ids=["layout", "no layout"])
@pytest.mark.parametrize(("precision", "dtype"), [("int8", "q8"), ("fp16", "fp16"), ("int4", "q4")])
def test_a_published_folder_gets_one_precision_from_its_best(published, tmp_path, options, precision, dtype):
    shutil.copy(fixture("optimum-llama-fp16"), published / "onnx/model_fp16.onnx")
    report = fused(published, out := tmp_path / "out", precision, **options)
    assert {name: dtype_inside(out / name) for name in models(out)} == {
        f"onnx/{stem}{SUFFIXES[dtype]}.onnx": dtype for stem in ("encoder", "model")
    }
    assert report.ok and set(report.dtypes.defaults.values()) == {dtype} and "README.md" in contents(out)
    assert {name for name in contents(out) if "_data" in name} == {f"{name}_data" for name in models(out)}
    assert statuses(report)["onnx/model_q4.onnx"] == "omitted"


def test_a_new_file_takes_the_place_of_one_that_only_would_copy(published, tmp_path):
    report = fused(published, out := tmp_path / "out", "int4", only=("model.onnx",))
    assert models(out) == ["onnx/encoder.onnx", "onnx/model_q4.onnx"]
    assert op_counts(onnx.load(out / "onnx/model_q4.onnx"))["GroupQueryAttention"] == 2
    assert statuses(report)["onnx/model_q4.onnx"] == "omitted"


def test_names_with_suffixes_do_not_come_to_lie_in_a_plain_folder(tmp_path):
    for name, source in (("a", "optimum-llama"), ("a_q4", "optimum-llama-q4"), ("b_fp16", "optimum-llama-fp16")):
        save_external(onnx.load(fixture(source)), tmp_path / f"in/{name}.onnx", f"{name}.bin")
    fused(tmp_path / "in", out := tmp_path / "out", "int4")
    assert {name: dtype_inside(out / name) for name in models(out)} == {"a_q4.onnx": "q4", "b_q4f16.onnx": "q4f16"}


def test_a_folder_for_the_library_with_one_graph_stays_one(tmp_path):
    fused(fixture("optimum-llama"), web := tmp_path / "web", None, **WEB)
    assert fused(web, tmp_path / "out", "int4").dtypes.available == ("q4",)
    assert models(tmp_path / "out") == ["onnx/model_q4.onnx"]
    (web / "onnx/model.onnx").rename(web / "model.onnx")  # an export, whose checkpoint's config had that section
    fused(web, tmp_path / "plain", "int4")
    assert models(tmp_path / "plain") == ["model.onnx"]


def test_a_merged_decoder_by_itself_gets_the_name_of_a_whole_model(tmp_path):
    source = shutil.copytree(fixture("optimum116-llama-merged").parent, tmp_path / "in")
    merged = onnx.load(source / "model.onnx")
    merged.ir_version = 8  # optimum 1.16 gave it that of the installed onnx, which transformers.js does not load
    onnx.save(merged, source / "decoder_model_merged.onnx")
    (source / "model.onnx").unlink()
    shutil.copy(fixture("optimum-llama-nopast"), source / "decoder_model.onnx")
    assert not fused(source, tmp_path / "out", "int4", **WEB).warnings
    assert models(tmp_path / "out") == ["onnx/model_q4.onnx"]


def test_the_other_graphs_of_a_genai_folder_shrink_under_their_names(tmp_path):
    source = shutil.copytree(fixture("genai-llama").parent, tmp_path / "in")
    shutil.copy(folder_fixture("optimum-whisper") / "encoder_model.onnx", source / "speech_fp16.onnx")
    config = json.loads((source / "genai_config.json").read_text())
    config["model"]["speech"] = {"filename": "speech_fp16.onnx"}
    (source / "genai_config.json").write_text(json.dumps(config))
    report = fused(source, out := tmp_path / "out", "int4", layout="genai")
    assert report.ok and models(out) == models(source) and dtype_inside(out / "speech_fp16.onnx") == "q4"


@pytest.mark.parametrize("source", [fixture("optimum-bert"), folder_fixture("optimum-whisper") / "encoder_model.onnx"])
def test_an_encoder_by_itself_is_done_once_it_has_shrunk(source, tmp_path):
    done = command("fuse", source, "-o", tmp_path / "out.onnx", "--precision", "int8")
    assert done.returncode == 0 and "Left unfused" not in done.stdout and "Loss: " in done.stdout, done.stderr
    assert (tmp_path / "out.onnx").stat().st_size < 0.6 * source.stat().st_size


def test_a_decoder_that_has_only_shrunk_is_still_a_finding(tmp_path):
    report = fused(fixture("optimum-llama-head12"), tmp_path, "all", **WEB)
    assert not report.ok and len(models(tmp_path)) == 5 and "[head_size]" in str(report)


def test_an_encoder_keeps_its_names_in_the_layout(tmp_path):
    source = folder_fixture("optimum-whisper") / "encoder_model.onnx"
    report = fused(source, tmp_path, "fp16", **WEB)
    assert report.output == str(tmp_path / "onnx/encoder_model_fp16.onnx")
    assert onnx.load(report.output).graph.output == onnx.load(source).graph.output
