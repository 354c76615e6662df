"""Rotary tables are evaluated in pieces, and hold what one long prompt gives."""

import json
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import fixture
from support.judge import judge
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.lower.nodes import tables


def stored_tables(model):
    return [numpy_helper.to_array(each) for each in model.graph.initializer if each.name.startswith("gqa_fuser/")]


def fused_tables(model, rows):
    options = Options(max_positions=rows, packed_qkv=False, verify=False)
    found = stored_tables(gqa_fuser.fuse(model, options=options).model)
    return [table for table in found if table.ndim == 2 and len(table) == rows]


@pytest.mark.parametrize("position_ids", [True, False])
@pytest.mark.parametrize("beyond", [0, 1, 2, tables.PIECE_ROWS + 1])
def test_every_row_has_the_angles_of_its_position(position_ids, beyond):
    rows = tables.PIECE_ROWS + beyond
    cos, sin = fused_tables(build(Variant(position_ids=position_ids, layers=2)), rows)
    speeds = (500.0 ** (-np.arange(0, 16, 2) / 16)).astype(np.float32)
    angles = np.arange(rows, dtype=np.float32)[:, None] * speeds
    np.testing.assert_allclose(cos, np.cos(angles), atol=1e-6)
    np.testing.assert_allclose(sin, np.sin(angles), atol=1e-6)


@pytest.mark.parametrize(
    "name", ["optimum-llama-nopast", "dynamo-llama-nomask", "genai-llama", "optimum-gptj", "optimum-llama-fp16"]
)
def test_pieces_give_what_one_prompt_gives(name, monkeypatch):
    whole = fused_tables(fixture(name), 60)
    monkeypatch.setattr(tables, "PIECE_ROWS", 7)
    monkeypatch.setattr(tables._TableRows, "at_once", lambda self: pytest.fail("the table was evaluated whole"))
    pieced = fused_tables(fixture(name), 60)
    assert len(whole) == 2
    np.testing.assert_allclose(pieced, whole, atol=1e-6)


def test_no_table_is_ever_in_memory_whole(tmp_path):
    rows = 2**19
    model = build(Variant(size=64))
    tracemalloc.start()
    try:
        report = gqa_fuser.fuse(model, tmp_path / "out.onnx", Options(max_positions=rows)).report
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report.max_positions == rows
    assert peak < rows * 32 * 4


def with_provider_options(folder, options):
    shutil.copytree(fixture("genai-llama").parent, folder)
    settings = json.loads((folder / "genai_config.json").read_text())
    settings["model"]["decoder"]["session_options"]["provider_options"] = [options]
    (folder / "genai_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("target", ["cpu", "webgpu"])
def test_two_stacked_tables_become_a_switch_in_the_graph(target, tmp_path):
    stacked = fixture("interfaces/stacked-longrope")
    report = gqa_fuser.fuse(stacked.parent, tmp_path, Options(target=target, ort_version="1.32")).report
    assert report.ok and all(layer.form.do_rotary for layer in report.layers)
    assert "multiRotaryCacheConcatOffset" not in (tmp_path / "genai_config.json").read_text()
    unguarded = Options(target=target, ort_version="1.32", guard=False)  # these generations pass the switch
    path = gqa_fuser.fuse(stacked.parent, tmp_path / "unguarded", unguarded).report.output
    found = judge(fixture("interfaces/stacked-longrope-for-cpu"), path, head_dim=16)
    assert {found[name][0] for name in ("single", "chunked", "batch")} == {"ok"}
    assert judge(fixture("interfaces/stacked-longrope-for-cpu"), stacked, head_dim=16)["single"][0] == "WRONG"
    assert gqa_fuser.verify(stacked, report.output).ok


@pytest.mark.parametrize("offset", ["256", "1.5"])
def test_an_offset_that_no_table_fits_is_an_error(offset, tmp_path):
    folder = with_provider_options(tmp_path / "in", {"NvTensorRtRtx": {"multi_rotary_cache_concat_offset": offset}})
    with pytest.raises(gqa_fuser.InputError, match="multiRotaryCacheConcatOffset"):
        gqa_fuser.fuse(folder, tmp_path / "out.onnx")


def test_an_offset_of_zero_stacks_nothing(tmp_path):
    folder = with_provider_options(tmp_path / "in", {"webgpu": {"multiRotaryCacheConcatOffset": "0"}})
    assert gqa_fuser.fuse(folder, tmp_path / "out").report.ok
    assert onnx.load(tmp_path / "out/model.onnx").graph.node
