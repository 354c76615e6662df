"""Real exports with each kind of cache and mask, against a driver that shares no code with the package."""

import onnx
import pytest
from support import attributes, fixture, gqa_nodes, having, op_counts
from support.decoder import open_session
from support.recent import RECENT, recent, verdicts

import gqa_fuser
from gqa_fuser import Options

NEWEST = Options(ort_version="1.32")
NOT_CAUSAL = {
    "dynamo-llama-mask4d": "mask_input",
    "dynamo-qwen3-mask4d-opset23": "mask_input",
    "hf-llama-static": "mask_input",
    "hf-paligemma-prefill": "not_causal",
}
KINDS = {
    "dynamo-deepseek_v3": ["latent"] * 2,
    "dynamo-gemma3-trimmed": ["trimmed", "growing"] * 2,
    "dynamo-gemma4": ["growing", "growing", "shared", "shared"],
    "dynamo-gemma4-trimmed": ["trimmed", "growing", "shared", "shared"],
    "dynamo-llama-static": ["static"] * 2,
    "dynamo-llama-tensorscatter": ["static"] * 2,
    "dynamo-mistral-trimmed": ["trimmed"] * 2,
    "hf-llama-static": ["static"] * 2,
}


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    reports = {}

    def fused(name):
        if name not in reports:
            reports[name] = gqa_fuser.fuse(recent(name), tmp_path_factory.mktemp(name) / "fused.onnx", NEWEST).report
        return reports[name]

    return fused


@pytest.mark.parametrize("name", RECENT)
def test_every_layer_is_fused_and_exact(name, newest):
    report = newest(name)
    assert report.ok and report.fused == RECENT[name]["attention_layers"]
    assert "whole model agrees" in report.verification
    kinds = [layer.attention.cache_kind for layer in report.layers]
    assert kinds == KINDS.get(name, kinds)
    model = onnx.load(report.output)
    assert len(gqa_nodes(model)) == report.fused and not {"Softmax", "Attention"} & set(op_counts(model))
    found = verdicts(name, open_session(report.output))
    assert {"single", "left-padded", "right-padded", "image"} <= having("ok", found) and not having("WRONG", found)
    # A trimmed present is shorter than a buffer.
    assert having("refused", found) - {"batch-chunked"} == ({"shared-buffer"} if "trimmed" in name else set())


@pytest.mark.parametrize("name", [name for name in RECENT if name not in NOT_CAUSAL and name.startswith("dynamo")])
def test_a_causal_layer_needs_no_option_and_is_never_wrong_with_right_padding(name, tmp_path):
    assert gqa_fuser.inspect(recent(name)).ok
    report = gqa_fuser.fuse(recent(name), tmp_path / "fused.onnx", Options(padding="right", verify=False)).report
    found = verdicts(name, open_session(report.output))
    assert found["single"] == "ok" and not having("WRONG", found)


@pytest.mark.parametrize(("name", "code"), NOT_CAUSAL.items())
def test_a_layer_that_is_not_causal_says_which_release_it_needs(name, code):
    for release, advice in ((None, "--ort-version 1.30"), ("1.29", "onnxruntime 1.30 or later")):
        refusals = [layer.refusal for layer in gqa_fuser.inspect(recent(name), Options(ort_version=release)).layers]
        assert {each.code for each in refusals} == {code} and advice in refusals[0].advice
    assert gqa_fuser.inspect(recent(name), Options(ort_version="1.30")).oldest_onnxruntime == "1.30"
    (refused, *_) = gqa_fuser.inspect(recent(name), Options(target="webgpu", ort_version="1.32")).layers
    assert "webgpu in onnxruntime 1.32 rejects causal=0" in refused.refusal.found


def test_without_causal_0_an_image_raises_and_the_report_says_so(tmp_path):
    name = "dynamo-gemma3-image"
    report = gqa_fuser.fuse(recent(name), tmp_path / "fused.onnx").report
    assert any("text only" in warning and "token_type_ids" in warning for warning in report.warnings)
    assert "an image" in {each.code: each.message for each in report.restrictions}["causal_bias"]
    assert verdicts(name, open_session(report.output), ["single", "image"]) == {"single": "ok", "image": "refused"}


def test_an_encoder_keeps_every_token(tmp_path):
    report = gqa_fuser.fuse(fixture("optimum-bert"), tmp_path / "fused.onnx", NEWEST).report
    assert (
        report.ok
        and [each.code for each in report.restrictions] == ["mask_width", "token_inputs"]
        and not any(layer.attention.causal for layer in report.layers)
    )
    assert {attributes(node)["causal"] for node in gqa_nodes(onnx.load(report.output))} == {0}
    assert {each.status for each in report.scenarios if "padded" in each.name} == {"ok"}


@pytest.mark.parametrize(
    ("options", "oldest", "borrowed", "outputs"),
    [
        ({}, "1.27", True, 3),
        ({"ort_version": "1.30"}, "1.27", True, 3),
        ({"ort_version": "1.32"}, "1.32", True, 1),
        ({"ort_version": "1.26"}, "1.22", False, 3),
    ],
)
def test_a_reader_takes_the_owners_presents_where_the_release_can(options, oldest, borrowed, outputs, tmp_path):
    options = Options(verify=False, **options)
    report = gqa_fuser.fuse(recent("dynamo-gemma4"), tmp_path / "fused.onnx", options).report
    owner, _, reader, _ = gqa_nodes(onnx.load(report.output))
    assert (report.oldest_onnxruntime, report.layers[2].form.borrowed, len(reader.output)) == (
        oldest,
        borrowed,
        outputs,
    )
    assert reader.input[3:5] == (owner.output[1:] if borrowed else owner.input[3:5])
    found = verdicts("dynamo-gemma4", open_session(report.output), ["left-padded", "shared-buffer"])
    assert set(found.values()) == {"ok"}


def test_what_a_kernel_gets_wrong_in_a_reader_is_a_hazard(newest):
    path = newest("dynamo-gemma4").output
    assert "borrowed_no_present" in {
        each.feature for each in gqa_fuser.inspect(path, Options(ort_version="1.30")).hazards
    }
    assert "borrowed_window" in {each.feature for each in gqa_fuser.inspect(path, Options(target="webgpu")).hazards}


def test_a_reader_is_read_back(newest, tmp_path):
    path = newest("dynamo-gemma4").output
    assert {layer.status for layer in gqa_fuser.inspect(path, NEWEST).layers} == {"kept"}
    again, plain = tmp_path / "right.onnx", tmp_path / "plain.onnx"
    assert gqa_fuser.fuse(path, again, Options(padding="right")).report.ok and gqa_fuser.unfuse(path, plain).report.ok
    for each in (again, plain):
        assert set(verdicts("dynamo-gemma4", open_session(each), ["single", "chunked"]).values()) == {"ok"}


@pytest.mark.parametrize(
    "name", ["dynamo-deepseek_v3", "dynamo-llama-static", "dynamo-mimo_v2_flash", "dynamo-gemma3-trimmed"]
)
def test_a_form_with_adapters_is_kept_or_retargeted(name, newest):
    report = newest(name)
    again = gqa_fuser.fuse(report.output, options=NEWEST)
    assert again.report.ok and {layer.status for layer in again.report.layers} == {"kept"}
    assert again.report.restrictions == report.restrictions and again.model == onnx.load(report.output)
    assert [(each.role, each.kind) for each in again.report.signature] == [(e.role, e.kind) for e in report.signature]
    other = gqa_fuser.inspect(report.output, Options(padding="right"))
    assert {layer.status for layer in other.layers} == {"fused"}
    assert gqa_fuser.verify(recent(name), report.output).ok


def test_a_static_present_stays_as_long_as_its_past(newest):
    outputs = onnx.load(newest("dynamo-llama-static").output).graph.output[1:]
    assert {value.type.tensor_type.shape.dim[2].dim_value for value in outputs} == {160}


def test_padded_values_share_no_buffer_before_1_30():
    """Those kernels clear a key buffer that is shared while the values' is not."""
    shares = [
        gqa_fuser.inspect(recent("dynamo-mimo_v2_flash"), Options(ort_version=release)).shared_buffer
        for release in (None, "1.29", "1.30")
    ]
    assert shares == [False, False, True]


def test_values_are_padded_by_default_only_where_that_is_faster():
    def codes(path, **options):
        return {layer.refusal and layer.refusal.code for layer in gqa_fuser.inspect(path, Options(**options)).layers}

    assert codes(recent("dynamo-mimo_v2_flash")) == {None}
    assert codes(recent("dynamo-mimo_v2_flash"), pad_values=False) == {"latent_attention"}
    assert codes(fixture("optimum-deepseek_v3")) == {"latent_attention"}
    assert gqa_fuser.fuse(fixture("optimum-deepseek_v3"), options=Options(pad_values=True)).report.ok


def test_an_export_that_reads_the_wrong_mask_columns_keeps_its_padded_tokens(newest):
    def forms(name):
        return [layer.form.verbatim for layer in newest(name).layers]

    assert forms("dynamo-gemma3-trimmed") == [True, False, True, False]
    assert forms("dynamo-gemma3-trimmed-as-given") == [True, True, True, False]


@pytest.mark.parametrize("name", ["dynamo-llama-static", "dynamo-llama-mask4d", "dynamo-mistral-trimmed"])
def test_the_last_token_is_not_guessed_from_another_kind_of_mask(name):
    with pytest.raises(gqa_fuser.UsageError, match="where the padding is"):
        gqa_fuser.fuse(recent(name), options=Options(ort_version="1.32", last_token_logits=True, verify=False))
