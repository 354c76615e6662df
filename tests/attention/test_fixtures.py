"""Every real export is read as its manifest describes it, and fuses to a model that an independent judge accepts."""

import onnx
import pytest
from support import MANIFEST, fixture, gqa_nodes, having, op_counts, verdicts

import gqa_fuser
from gqa_fuser import Options

LEFT_ALONE = {"optimum-bert", "optimum-deepseek_v3", "optimum-llama-head12", "optimum-whisper"}
FUSED = sorted(set(MANIFEST) - LEFT_ALONE)
UNJUDGED = {"torchscript-llama-bf16"}  # the CPU provider runs no bfloat16
# What the default form refuses, besides several tokens after a past in a batch.
LIMITED = {"optimum116-llama-merged": {"chunked"}, "dynamo-llama-nomask": {"shared-buffer"}}


def features(name):
    return dict(feature.partition("=")[::2] for feature in MANIFEST[name]["features"])


def expected(name, layer):
    entry, has = MANIFEST[name], features(name)
    slides = "sliding_window" in has and str(layer) in has.get("sliding_layers", str(layer)).split(",")
    return {
        "dtype": entry["dtype"],
        "heads": entry["num_heads"],
        "kv_heads": entry["kv_heads"],
        "head_size": entry["head_dim"],
        "scale": pytest.approx(
            {"24**-0.5": 24**-0.5, "1.0": 1.0, None: entry["head_dim"] ** -0.5}[has.get("scale")], rel=5e-3
        ),
        "rotary": "interleaved" if "interleaved_rotary" in has else "half" if "rotary" in has else None,
        "rotary_dims": int(has.get("partial_rotary", entry["head_dim"])) if "rotary" in has else None,
        "window": int(has["sliding_window"]) if slides else None,
        "softcap": pytest.approx(float(has["softcap"])) if "softcap" in has else None,
        "sinks": "sinks" in has,
    }


def interface(model):
    return [[(value.name, value.type.tensor_type.elem_type) for value in side] for side in (model.input, model.output)]


@pytest.mark.parametrize("name", FUSED)
def test_the_default_form(name, tmp_path):
    report = gqa_fuser.fuse(fixture(name), fused := tmp_path / "fused.onnx").report
    count = MANIFEST[name]["attention_layers"]
    assert report.ok and len(report.layers) == count * (2 if "if_subgraphs" in features(name) else 1)
    for layer in report.layers:
        wanted = expected(name, layer.index % count)
        assert {key: getattr(layer.attention, key) for key in wanted} == wanted
        assert layer.error is not None

    before, after = (onnx.load(path, load_external_data=False) for path in (fixture(name), fused))
    assert interface(after.graph) == interface(before.graph)
    assert len(gqa_nodes(after)) == len(report.layers)
    assert not {"Attention", "MultiHeadAttention", "Softmax"}.intersection(op_counts(after)) or "moe" in features(name)
    if name in UNJUDGED:
        return
    found = verdicts(name, fused, far="w4096" in name)
    if gqa_nodes(before):  # these are wrong in the original, and tests/lower/test_retarget.py has the right values
        del found["left-padded"], found["gap-in-prompt"]
    assert found["single"] == "ok" and not having("WRONG", found)
    assert having("refused", found) - {"batch-chunked"} == LIMITED.get(name, set())


@pytest.mark.parametrize("name", sorted(set(FUSED) - UNJUDGED))
def test_the_builders_form_is_exact_or_raises(name, tmp_path):
    fused = tmp_path / "fused.onnx"
    assert gqa_fuser.fuse(fixture(name), fused, Options(padding="right")).report.ok
    found = verdicts(name, fused)
    assert found["single"] == "ok" and not having("WRONG", found)


def test_bfloat16_says_how_it_was_verified():
    report = gqa_fuser.fuse(fixture("torchscript-llama-bf16")).report
    assert "in float32, since the CPU provider has no bfloat16" in report.verification
    assert any("--target cuda" in warning for warning in report.warnings)


def test_the_old_attention_and_its_shape_arithmetic_are_gone():
    result = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(padding="right", shared_buffer=True))
    counts = op_counts(result.model)
    assert not {"Softmax", "Cos", "Sin", "Neg", "Transpose", "Trilu", "ScatterND", "Range"}.intersection(counts)
    assert result.report.nodes_after == counts.total() < result.report.nodes_before / 3


def test_a_merged_decoder_has_each_weight_once(tmp_path):
    original = fixture("optimum116-llama-merged")
    gqa_fuser.fuse(original, fused := tmp_path / "fused.onnx", Options(max_positions=16))
    assert fused.stat().st_size < original.stat().st_size
    matrices = [tensor.raw_data for tensor in onnx.load(fused).graph.initializer if len(tensor.raw_data) > 4000]
    assert len(set(matrices)) == len(matrices) > 8


def test_cross_attention_is_left_and_is_no_finding():
    report = gqa_fuser.fuse(fixture("optimum-whisper")).report
    assert {layer.refusal and layer.refusal.code for layer in report.layers} == {None, "cross_attention"}
    assert report.ok and report.fused == 4


def test_longrope_keeps_its_switch_with_rotary_inside_the_node(tmp_path):
    name, fused = "dynamo-phi3-longrope", tmp_path / "fused.onnx"
    (layer, _) = gqa_fuser.fuse(fixture(name), fused, Options(do_rotary=True)).report.layers
    assert layer.form.do_rotary and op_counts(onnx.load(fused))["If"] == 1
    assert {"single", "long", "right-padded"} <= having("ok", verdicts(name, fused))  # which all cross the switch
    assert {layer.status for layer in gqa_fuser.inspect(fused, Options(do_rotary=True)).layers} == {"kept"}
    (layer, _) = gqa_fuser.inspect(fixture(name), Options(max_positions=64)).layers
    assert layer.form.max_positions is None and "no table can hold the angles" in layer.notes[0]
