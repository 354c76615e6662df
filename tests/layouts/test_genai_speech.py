"""`--layout genai` on Whisper's export: real genai must give the export's logits, and near misses must say why not."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support import command, op_counts
from support.edits import add_input, add_node, redirect, renamed
from support.genai import config_of, packaged, warned
from support.genai_speech import (
    ENCODER,
    EXPORT,
    FIRST,
    LATER,
    MERGED,
    PROMPTS,
    error_in_genai,
    exported_logits,
    features,
    started,
)

import gqa_fuser
from gqa_fuser import UsageError, VerificationError


def export_with(folder, *graphs, **edits):
    """A copy with only these graphs. Each edit is named by the constant of its graph, and changes the model."""
    shutil.copytree(
        EXPORT, folder, ignore=lambda _, names: [n for n in names if n.endswith("onnx") and n not in graphs]
    )
    for constant, edit in edits.items():
        path = folder / globals()[constant]
        model = onnx.load(path)
        onnx.save(edit(model) or model, path)
    return folder


def separate(folder, **edits):
    return export_with(folder, ENCODER, FIRST, LATER, **edits)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech") / "genai"
    return folder, packaged(EXPORT, folder, verify=True)[0]


def test_the_folder_has_the_builders_files_and_names(written):
    folder, report = written
    assert {path.name for path in folder.iterdir()} == {
        *("encoder.onnx", "decoder.onnx", "genai_config.json", "audio_processor_config.json"),
        *("config.json", "generation_config.json"),
    }
    encoder, decoder = (onnx.load(folder / name) for name in ("encoder.onnx", "decoder.onnx"))
    caches = [f"{side}_%s_{layer}" for layer in range(2) for side in ("key", "value")]
    assert [each.name for each in encoder.graph.output] == [
        "hidden_states",
        *(f"present_{c}" % "cross" for c in caches),
    ]
    pasts = {f"past_{cache}" % kind for cache in caches for kind in ("self", "cross")}
    assert {each.name for each in decoder.graph.input} == {"input_ids", *pasts}
    assert op_counts(decoder)["GroupQueryAttention"] == 2
    config = config_of(folder)
    assert config["model"]["type"] == "whisper" and config["model"]["context_length"] == 64
    assert not config["search"]["past_present_share_buffer"]
    assert report.ok and [file.final_run.provider for file in report.files] == ["CPUExecutionProvider"] * 2
    assert [each.status for each in report.scenarios if each.name == "the graphs for genai"] == ["ok"]


def test_genai_gives_the_exports_logits(written):
    assert error_in_genai(written[0]) < 1e-5
    own, others = (exported_logits(EXPORT, audio, PROMPTS) for audio in (features(2), features(2)[::-1].copy()))
    assert np.abs(own - others).max() > 1e-2 * np.abs(own).max()  # so the audio does matter


def test_a_beam_search_finds_the_exports_best_pair_of_tokens(written):
    audio, beams = features(1), 4
    generator = started(written[0], audio, PROMPTS[:1], num_beams=beams, max_length=6)
    while not generator.is_done():
        generator.generate_next_token()

    def scores(ids):
        logits = exported_logits(EXPORT, audio, [ids])[0, -1]
        return logits - np.log(np.exp(logits).sum())

    firsts = scores(PROMPTS[0])
    pairs = {(a, b): firsts[a] + s for a in np.argsort(-firsts)[:beams] for b, s in enumerate(scores([*PROMPTS[0], a]))}
    assert tuple(generator.get_sequence(0)[4:]) == max(pairs, key=pairs.get)


def test_prompts_of_unequal_length_raise_even_after_another_run(written, tmp_path):
    assert gqa_fuser.fuse(written[0], tmp_path / "again").report.ok
    for folder in (written[0], tmp_path / "again"):
        with pytest.raises(RuntimeError, match="padded_batch"):
            started(folder, features(2), [PROMPTS[0], [1, 5, 0, 0]]).generate_next_token()


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"precision": "fp16"}, 0.01),
        ({"precision": "int8"}, 0.05),
        ({"precision": "w8a8"}, 0.1),
        ({"precision": "int4"}, 0.4),
        ({"kv_cache": "int8"}, 0.1),
        ({"last_token_logits": True, "ort_version": "1.32"}, 1e-5),
    ],
    ids=str,
)
def test_other_precisions_and_forms(options, most, tmp_path):
    report, _ = packaged(EXPORT, tmp_path / "out", **options)
    assert report.ok and most / 1000 < error_in_genai(tmp_path / "out") < most
    kinds = {each.type.tensor_type.elem_type for each in onnx.load(tmp_path / "out/encoder.onnx").graph.output[1:]}
    assert kinds == {TensorProto.FLOAT16 if options.get("precision") == "fp16" else TensorProto.FLOAT}


def test_the_encoders_loss_covers_the_cross_caches(tmp_path):
    """Only the weights that were moved are quantized, so the encoder's states stay exact."""
    report, _ = packaged(EXPORT, tmp_path / "out", precision="int4", exclude=("/conv*", "/layers.*"), verify=True)
    (encoder,) = (file for file in report.files if file.graph == ENCODER)
    assert op_counts(onnx.load(encoder.path))["MatMulNBits"] == 4 and encoder.loss.divergence > 0.01


def anonymous(model):
    """No name says what a tensor is, and the inputs and outputs are in reverse order."""
    for values in (model.graph.input, model.graph.output):
        values.reverse()
    values = (*model.graph.input, *model.graph.output)
    return renamed(model, {value.name: f"t{number}" for number, value in enumerate(values)})


def with_cache_position(model):
    """As exports have it that take the positions as an input."""
    counter = next(node for node in model.graph.node if node.op_type == "Range")
    name = add_input(model, "cache_position", TensorProto.INT64, ["decoder_sequence_length"])
    redirect(model, counter.output[0], lambda old: name)


def anonymous_inputs(model):
    model.graph.input.reverse()
    return renamed(model, {value.name: f"t{number}" for number, value in enumerate(model.graph.input)})


EXPORTS = {
    "merged": lambda folder: export_with(folder, ENCODER, MERGED),
    "anonymous": lambda folder: separate(folder, FIRST=anonymous, LATER=anonymous),
    "anonymous and merged": lambda folder: export_with(folder, ENCODER, MERGED, MERGED=anonymous_inputs),
    "cache positions": lambda folder: separate(folder, LATER=with_cache_position),
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_other_exports(kind, tmp_path):
    report, _ = packaged(EXPORTS[kind](tmp_path / "export"), tmp_path / "out", verify=True)
    assert report.ok and error_in_genai(tmp_path / "out") < 1e-5


def change_weight(model, is_it, change):
    weight = next(each for each in model.graph.initializer if is_it(each))
    weight.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(weight)), weight.name))


def with_128_bins(model):
    change_weight(model, lambda each: each.dims[1:2] == [80], lambda values: np.resize(values, (64, 128, 3)))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 128


def test_the_mel_bins_are_the_encoders(tmp_path):
    export = separate(tmp_path / "export", ENCODER=with_128_bins)
    packaged(export, tmp_path / "out", verify=True)
    audio = json.loads((tmp_path / "out/audio_processor_config.json").read_text())
    assert audio["feature_extraction"]["sequence"][-1]["operation"]["attrs"]["n_mel"] == 128
    assert error_in_genai(tmp_path / "out", export, bins=128) < 1e-5


def test_decoders_that_disagree_are_not_written(tmp_path):
    def with_other_weights(model):
        change_weight(model, lambda each: each.dims == [64, 32], lambda values: -values)

    with pytest.raises(VerificationError, match="not shown to give the export's logits"):
        packaged(separate(tmp_path / "export", LATER=with_other_weights), tmp_path / "out", verify=True)
    assert not (tmp_path / "out").exists()


def with_length(length):
    def edit(model):
        model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value = length

    return edit


def with_another_input(model):
    name = add_input(model, "heat", TensorProto.FLOAT, [1])
    last_norm = [node for node in model.graph.node if node.op_type == "LayerNormalization"][-1]
    redirect(model, last_norm.input[0], lambda old: add_node(model, "Mul", old, name))


def with_other_features(folder):
    (separate(folder) / "preprocessor_config.json").write_text('{"hop_length": 320}')
    return folder


def fused_before(folder):
    gqa_fuser.fuse(EXPORT, folder, gqa_fuser.Options(verify=False))
    return folder


REFUSED = {
    "no encoder": (lambda folder: export_with(folder, FIRST, LATER), "built like Whisper"),
    "ten seconds": (lambda folder: separate(folder, ENCODER=with_length(1000)), "built like Whisper"),
    "no past": (lambda folder: export_with(folder, ENCODER, FIRST), "needs a merged decoder, or"),
    "one token": (lambda folder: separate(folder, LATER=with_length(1)), "takes one token a step"),
    "another input": (lambda folder: separate(folder, LATER=with_another_input), "also reads 'heat'"),
    "other features": (with_other_features, "320 as hop_length"),
    "fused": (fused_before, "the export itself"),
    "one graph": (lambda folder: EXPORT / LATER, "give the whole folder"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_genai_cannot_run_is_a_usage_error(kind, tmp_path):
    make, words = REFUSED[kind]
    with pytest.raises(UsageError, match=words):
        packaged(make(tmp_path / "export"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_target_that_needs_a_shared_buffer_gets_nothing(tmp_path):
    done = command(
        "fuse", EXPORT, "-o", tmp_path / "out", "--layout", "genai", "--target", "dml", "--precision", "fp16"
    )
    assert done.returncode == 3 and "in one buffer" in " ".join(done.stdout.split()) and not (tmp_path / "out").exists()


def test_both_graphs_get_the_targets_provider(tmp_path):
    _, config = packaged(EXPORT, tmp_path / "out", target="cuda", precision="fp16")
    for graph in ("encoder", "decoder"):
        assert config["model"][graph]["session_options"]["provider_options"] == [{"cuda": {"enable_cuda_graph": "0"}}]


def test_settings_that_genai_ignores_get_a_warning(written, tmp_path):
    export = separate(tmp_path / "export")
    (export / "generation_config.json").write_text('{"suppress_tokens": [7], "forced_decoder_ids": null}')
    assert warned(packaged(export, tmp_path / "out")[0], "does not apply the export's suppress_tokens.")
    assert not warned(written[1], "does not apply")


def test_verify_says_why_it_cannot_compare_the_folders(written):
    with pytest.raises(UsageError, match="not the export's"):
        gqa_fuser.verify(EXPORT, written[0])
    assert gqa_fuser.verify(written[0] / "decoder.onnx", written[0] / "decoder.onnx").ok
