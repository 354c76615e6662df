"""A folder with one model at its top: its subfolders come along, or a warning names their graphs."""

import shutil

import pytest
from support import contents, fixture

import gqa_fuser
from gqa_fuser import Options

QUICK = Options(verify=False)


def export(root, top, **below):
    root.mkdir()
    shutil.copy(fixture("optimum-llama"), root / top)
    shutil.copy(fixture("optimum-llama").with_name("config.json"), root)
    for folder, name in below.items():
        (root / folder).mkdir()
        shutil.copy(fixture(name), root / folder)
    return root


@pytest.mark.parametrize("top", ["model.onnx", "decoder.onnx"])
def test_other_parts_come_along(top, tmp_path):
    source = export(tmp_path / "in", top, vision="optimum-bert", draft="optimum-mistral")
    (source / "pooling").mkdir()
    for folder in ("pooling", "draft"):
        (source / folder / "config.json").write_text("{}")
    out = tmp_path / "out"
    assert gqa_fuser.fuse(source, out, QUICK).report.fused == 4
    assert contents(out).keys() == contents(source).keys()
    assert [graph.status for graph in gqa_fuser.verify(source, out).graphs].count("compared") == 2
    shutil.rmtree(out / "vision")
    assert not gqa_fuser.verify(source, out).ok


def test_earlier_outputs_and_broken_files_are_named_and_change_nothing(tmp_path):
    source = export(tmp_path / "in", "model.onnx")
    gqa_fuser.fuse(source, source / "fused/model.onnx", QUICK)
    (source / "backup").mkdir()
    (source / "backup/old.onnx").write_text("broken")
    report = gqa_fuser.fuse(source, tmp_path / "out", QUICK).report
    assert report.fused == 2 and sorted(contents(tmp_path / "out")) == ["config.json", "model.onnx"]
    assert "backup/old.onnx, fused/model.onnx" in report.warnings[0]
    assert gqa_fuser.verify(source, source / "fused").ok


def test_genai_takes_the_top_model(tmp_path):
    source = export(tmp_path / "in", "model.onnx", int4="optimum-llama-q4")
    report = gqa_fuser.fuse(source, tmp_path / "out", Options(layout="genai", verify=False)).report
    assert report.fused == 2 and any("int4/model.onnx" in warning for warning in report.warnings)
    assert gqa_fuser.verify(source, tmp_path / "out").ok
