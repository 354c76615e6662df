"""The nodes that `fuse` puts around the operator are read back: other spellings, guards, and near misses."""

import numpy as np
import onnx
import pytest
from support import all_nodes, fixture, gqa_nodes, op_counts
from support.caches import CAPACITY, CutShort, Filled, Hybrid, Inverted, Latent, Pair, Spans, Static
from support.callers import Loop
from support.decoder import open_session
from support.edits import add_node, redirect
from support.recent import recent
from support.round_trips import export, verdicts
from support.synthetic import Spelling

import gqa_fuser
from gqa_fuser import Options

LEFT = np.array([[1] * 6, [0] * 2 + [1] * 4])
NEWEST = Options(ort_version="1.32", verify=False)
OTHER = Options(ort_version="1.30", packed_qkv=False)
ADAPTED = ["dynamo-deepseek_v3", "dynamo-llama-static", "dynamo-mimo_v2_flash", "dynamo-qwen3-mask4d-opset23"]


def round_trips(model, folder, **options):
    """Yields the pair of the export and its retargeted model, and then of the export and its unfused one."""
    pair = Pair(model, folder, verify=False, **options)
    again = gqa_fuser.fuse(pair.report.output, folder / "again.onnx", OTHER).report
    standard = gqa_fuser.unfuse(pair.report.output, folder / "standard.onnx").report
    assert again.ok and standard.ok and {layer.status for layer in again.layers} == {"fused"}
    for report in (again, standard):
        pair.sessions[1] = open_session(report.output)
        yield pair


@pytest.mark.parametrize("release", [None, "1.21"], ids=["bias", "no-bias"])
@pytest.mark.parametrize("write", ["TensorScatter", "ScatterElements", "ScatterND"])
def test_a_static_cache_is_written_and_masked_as_in_the_export(write, release, tmp_path):
    mask = np.pad(LEFT, [(0, 0), (0, CAPACITY - 6)])
    for pair in round_trips(Static(write).model(), tmp_path, ort_version=release):
        assert pair.outcome(np.ones((2, CAPACITY), int), 1, 9, offset=[9, 2]) == "ok"
        assert pair.outcome(mask, 6, 0, offset=[0, 0]) == "ok"  # at padded tokens too


def test_a_token_that_sees_no_key_still_gets_zeros_from_the_standard_operator(tmp_path):
    for pair in round_trips(Filled("TensorScatter").model(), tmp_path):
        assert pair.outcome(LEFT, 1, 9, offset=[9, 2], filled=[4, 0]) == "ok"


@pytest.mark.parametrize(
    ("model", "mask", "outputs"),
    [
        (Hybrid(Spelling(mask="add")), LEFT, ["next_sum"]),
        (Hybrid(Spelling(mask="where")), LEFT, ["next_sum"]),
        (Inverted(), 1 - LEFT, None),
        (CutShort(window=4), LEFT, None),
        (Latent(shows_values=True), np.ones((1, 6), int), None),
    ],
    ids=["hybrid-add", "hybrid-where", "inverted", "cut-short", "latent"],
)
def test_every_token_keeps_its_values(model, mask, outputs, tmp_path):
    for pair in round_trips(model.model(), tmp_path, ort_version="1.32"):
        assert pair.outcome(mask, 6, outputs=outputs) == "ok"


def test_a_newer_release_lifts_the_guard_against_images(tmp_path):
    name = "dynamo-gemma3-image"
    first = gqa_fuser.fuse(recent(name), tmp_path / "first.onnx", Options(verify=False)).report.output
    assert verdicts(name, first)["image"] == "refused"
    again = gqa_fuser.fuse(first, tmp_path / "again.onnx", OTHER).report.output
    standard = gqa_fuser.unfuse(first, tmp_path / "standard.onnx").report.output
    assert set(verdicts(name, again).values()) == set(verdicts(name, standard).values()) == {"ok"}


@pytest.mark.parametrize(
    ("model", "options", "code"), [(Spans(), {}, "causal_bias"), (Hybrid(), {"padding": "right"}, "no_padding")]
)
def test_unfusing_keeps_a_guard_where_padded_tokens_have_other_values(model, options, code, tmp_path):
    pair = Pair(model.model(), tmp_path, verify=False, **options)
    report = gqa_fuser.unfuse(pair.report.output, tmp_path / "standard.onnx").report
    pair.sessions[1] = open_session(report.output)
    assert code in {each.code for each in report.restrictions}
    assert f"[{code}]" in pair.outcome(LEFT, 6, token_type_ids=[[1, 1, 1, 1, 0, 0]] * 2)
    assert pair.outcome([[1] * 6], 6, token_type_ids=[[0] * 6]) == "ok"


def test_an_unfused_mask_has_to_cover_the_past():
    fused = gqa_fuser.fuse(fixture("optimum-bloom"), options=NEWEST).model
    with pytest.raises(Exception, match="Non-zero status"):
        Loop(gqa_fuser.unfuse(fused, verify=False).model).start(1, 4).step([[1]], 1)


def test_an_unfused_model_raises_on_a_window_sized_cache():
    options = Options(window_cache=True, padding="right", verify=False)
    loop = Loop(gqa_fuser.unfuse(gqa_fuser.fuse(fixture("optimum-gemma2"), options=options).model).model).start(1, 0)
    windowed = {name: np.zeros((1, 2, 8, 16), np.float32) for name in loop.cache if ".0." in name}
    with pytest.raises(Exception, match=r"\[(mask_width|cache_lengths)\]"):
        loop.step([[1]], 1, **windowed)


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_an_unfused_quantized_cache_holds_the_same_bytes(bits):
    fused = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(kv_cache=bits, verify=False)).model
    loops = [Loop(model) for model in (fused, gqa_fuser.unfuse(fused).model)]
    for width, new in ((6, 6), (7, 1)):
        want, got = (loop.step([[1] * width], new) for loop in loops)
        np.testing.assert_allclose(got, want, atol=1e-3)
    assert all(np.array_equal(loops[0].cache[name], value) for name, value in loops[1].cache.items())


@pytest.mark.parametrize("name", [*ADAPTED, "optimum-llama", "optimum-bloom"])
def test_nodes_do_not_pile_up(name):
    model, counts = export(name), []
    for release in ("1.32", "1.30") * 2 + ("1.32",):
        result = gqa_fuser.fuse(model, options=Options(ort_version=release, packed_qkv=release == "1.32", verify=False))
        assert {layer.status for layer in result.report.layers} == {"fused"}
        model = result.model
        counts.append(op_counts(model))
    assert counts[2] == counts[4]


@pytest.mark.parametrize("name", ADAPTED)
def test_renamed_tensors_do_no_harm(name, tmp_path):
    model = gqa_fuser.fuse(recent(name), options=Options(ort_version="1.32", shared_buffer=False, guard=False)).model
    inner = {each for node in model.graph.node for each in node.output} - {each.name for each in model.graph.output}
    names = {each: f"t{number}" for number, each in enumerate(sorted(inner - {""}))}
    for node in all_nodes(model.graph):
        node.name = ""
        for field in (node.input, node.output):
            field[:] = [names.get(each, each) for each in field]
    del model.graph.value_info[:]
    report = gqa_fuser.fuse(model, tmp_path / "again.onnx", OTHER).report
    assert report.ok and set(verdicts(name, report.output).values()) == {"ok"}


def _doubled(model, tensor):
    redirect(model, tensor, lambda old: add_node(model, "Mul", old, np.float32(2)))


def _maximum(model, tensor):
    redirect(model, tensor, lambda old: add_node(model, "Max", old, np.int32(0)))


@pytest.mark.parametrize(
    ("name", "edit", "what"),
    [
        ("dynamo-llama-mask4d", lambda model, node: _doubled(model, node.input[10]), "attention_bias"),
        ("dynamo-llama-mask4d", lambda model, node: _doubled(model, node.output[0]), "tokens that see no key"),
        ("dynamo-llama-static", lambda model, node: _maximum(model, node.input[5]), "seqlens_k"),
        ("dynamo-mimo_v2_flash", lambda model, node: _doubled(model, node.input[2]), "padding of the values"),
        ("dynamo-deepseek_v3", lambda model, node: _doubled(model, node.output[0]), "latent cache"),
    ],
)
def test_an_adapter_that_another_tool_has_changed_is_refused(name, edit, what):
    model = gqa_fuser.fuse(recent(name), options=NEWEST).model
    edit(model, gqa_nodes(model)[0])
    refusals = [layer.refusal for layer in gqa_fuser.inspect(model, OTHER).layers]
    assert all(each.code == "operator_form" and f"{what} another tool has changed" in each.found for each in refusals)
    report = gqa_fuser.unfuse(model, verify=False).report
    assert not report.ok and what in report.left[0].reason


def test_a_mask_that_went_with_its_guard_is_not_guessed():
    options = Options(ort_version="1.21", guard=False, verify=False)
    model = gqa_fuser.fuse(Static("ScatterND").model(), options=options).model
    assert "the export's mask is gone" in gqa_fuser.inspect(model).layers[0].refusal.found


def test_a_layer_that_the_new_target_lacks_becomes_standard_nodes(tmp_path):
    first = gqa_fuser.fuse(fixture("optimum-gemma2"), options=Options(padding="compact", verify=False)).model
    report = gqa_fuser.fuse(first, path := tmp_path / "again.onnx", Options(target="portable")).report
    assert [layer.status for layer in report.layers] == ["refused", "fused"] and not report.hazards
    assert len(gqa_nodes(onnx.load(path))) == 1 and set(verdicts("optimum-gemma2", path).values()) == {"ok"}


def test_positions_that_graph_capture_ignored_are_read_again(tmp_path):
    options = Options(target="webgpu", ort_version="1.32", graph_capture=True, verify=False)
    first = gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "first.onnx", options).report.output
    assert verdicts("optimum-llama", first)["restarted-positions"] == "WRONG"  # as its report says
    again = gqa_fuser.fuse(first, tmp_path / "again.onnx").report.output
    assert set(verdicts("optimum-llama", again).values()) == {"ok"}
