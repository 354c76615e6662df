"""The names and counts by which transformers.js finds a folder's files."""

import json
import shutil

import onnx
import pytest
from support import contents, fixture, folder_fixture, having, save_external, verdicts

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.layouts import transformers_js

WEB = Options(layout="transformers.js", verify=False)
SECTION, COUNTS = "transformers.js_config", "use_external_data_format"


def export(root, config=None, **graphs):
    for name, source in graphs.items():
        save_external(onnx.load(fixture(source)), root / f"onnx/{name}.onnx", f"{name}.onnx_data")
    usual = json.loads(fixture("optimum-llama").with_name("config.json").read_text())
    (root / "config.json").write_text(json.dumps(usual | (config or {})))
    return root


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_every_graph_moves_into_onnx_under_its_own_name(tmp_path):
    source = folder_fixture("optimum-whisper")
    assert gqa_fuser.fuse(source, tmp_path / "out", WEB).report.ok
    graphs = {f"onnx/{path.name}" for path in source.glob("*.onnx")}
    assert contents(tmp_path / "out").keys() == graphs | {"config.json", "generation_config.json"}
    for name in graphs:
        before, after = onnx.load(source / name.removeprefix("onnx/")), onnx.load(tmp_path / "out" / name)
        assert [each.name for each in after.graph.input] == [each.name for each in before.graph.input]


@pytest.mark.parametrize(
    ("source", "name", "written"),
    [
        ("optimum-llama", "model_uint8", "model_uint8"),
        ("optimum-llama-q4", "model", "model_q4"),
        ("dynamo-llama-embeds", "decoder_model_merged_q2", "decoder_model_merged_q2"),
    ],
)
def test_one_graph_keeps_its_stem_and_suffix(source, name, written, tmp_path):
    report = gqa_fuser.fuse(export(tmp_path / "in", **{name: source}), tmp_path / "out", WEB).report
    assert report.output == str(tmp_path / f"out/onnx/{written}.onnx")


@pytest.mark.parametrize("options", [WEB, Options(verify=False)], ids=["layout", "already for the web"])
def test_data_is_split_and_counted_everywhere(options, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers_js, "CHUNK_BYTES", 150_000)
    stale = {COUNTS: {"model.onnx": 1, "model_q4.onnx": 1}}
    config = {SECTION: stale | {"dtype": "q4", "device_config": {"webgpu": stale}}, "text_config": {SECTION: stale}}
    source = export(tmp_path / "in", config, model="optimum-llama", model_q4="optimum-llama-q4")
    gqa_fuser.fuse(source, out := tmp_path / "out", options)
    chunks = {name: sorted(out.glob(f"onnx/{name}_data*")) for name in stale[COUNTS]}
    assert [path.name for path in chunks["model.onnx"]][:2] == ["model.onnx_data", "model.onnx_data_1"]
    assert all(path.stat().st_size <= 150_000 for paths in chunks.values() for path in paths)
    counts = {COUNTS: {name: len(paths) for name, paths in chunks.items()}}
    assert config_of(out)[SECTION] == counts | {"dtype": "q4", "device_config": {"webgpu": counts}}
    assert config_of(out)["text_config"] == {SECTION: counts}
    assert not having("WRONG", verdicts("optimum-llama", out / "onnx/model.onnx"))


def test_a_copied_graph_gets_data_that_it_can_find(tmp_path):
    source = export(tmp_path / "in", model="optimum-llama")
    save_external(onnx.load(fixture("optimum-bert")), source / "encoder_model.onnx", "weights.bin")
    gqa_fuser.fuse(source, out := tmp_path / "out", WEB)
    assert config_of(out)[SECTION][COUNTS] == {"encoder_model.onnx": 1, "model.onnx": 1}
    shutil.rmtree(source)
    assert (out / "onnx/encoder_model.onnx_data").is_file() and not (out / "weights.bin").exists()
    assert gqa_fuser.verify(fixture("optimum-bert"), out / "onnx/encoder_model.onnx").ok


def test_the_summary_leaves_out_what_its_loop_cannot_run_into(tmp_path):
    source = fixture("optimum-llama").parent
    plain = gqa_fuser.fuse(source, tmp_path / "plain", Options(verify=False)).report
    web = gqa_fuser.fuse(source, tmp_path / "web", WEB).report
    assert [each.code for each in web.restrictions] == [each.code for each in plain.restrictions]
    assert "mask_width" in web.kept_by_consumer
    assert "mismatched sizes" in str(plain)
    assert "mismatched sizes" not in str(web)


def test_two_graphs_cannot_take_one_place(tmp_path):
    source = export(tmp_path / "in", model="optimum-llama")
    shutil.copy(fixture("optimum-mistral"), source)
    with pytest.raises(gqa_fuser.UsageError, match=r"model\.onnx would take the place of onnx/model\.onnx"):
        gqa_fuser.fuse(source, tmp_path / "out", WEB)


def test_a_name_that_it_does_not_look_for_gets_a_warning(tmp_path):
    source = export(tmp_path / "in", model_q8="optimum-llama", model_q4="optimum-llama-q4")
    (warning,) = gqa_fuser.fuse(source, tmp_path / "out", WEB).report.warnings
    assert "model_file_name: 'model_q8'" in warning
    warnings = gqa_fuser.fuse(folder_fixture("hf-llama"), tmp_path / "pair", WEB).report.warnings
    assert len(warnings) == 2 and all("cannot generate with" in each for each in warnings)
