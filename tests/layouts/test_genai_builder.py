"""A folder that genai ran still runs, with or without --layout genai, or nothing is written."""

import json
import shutil

import onnx
import pytest
from support import command, fixture
from support.consumers import genai_tokens
from support.edits import renamed
from support.genai import PROMPTS, config_of, copy_of, edited, packaged, served, warned

from gqa_fuser import InputError, UsageError

BUILT = fixture("genai-llama").parent
PROVIDERS = "model.decoder.session_options.provider_options"


def built(tmp_path, entries=None):
    return edited(copy_of("genai-llama", tmp_path / "in"), entries or {})


def providers(config):
    return config["model"]["decoder"]["session_options"]["provider_options"]


@pytest.fixture(scope="module")
def tokens():
    return genai_tokens(BUILT, PROMPTS, 6)


def with_other_graphs(tmp_path, decoder):
    """The decoder under this name, a graph that the config gives another job, and one that it does not name."""
    folder = built(tmp_path, {"model.decoder.filename": decoder, "model.vision": {"filename": "vision.onnx"}})
    (folder / decoder).parent.mkdir(exist_ok=True)
    (folder / "model.onnx").rename(folder / decoder)
    (folder / "model.onnx.data").rename((folder / decoder).with_name("model.onnx.data"))
    shutil.copy(fixture("optimum-qwen3"), folder / "vision.onnx")
    shutil.copy(fixture("optimum-llama"), folder / "spare.onnx")
    return folder


@pytest.mark.parametrize(
    ("decoder", "layout"), [("model.onnx", None), ("model.onnx", "genai"), ("decoder/model.onnx", None)]
)
def test_a_folder_of_several_graphs_keeps_its_decoder(decoder, layout, tokens, tmp_path):
    folder = with_other_graphs(tmp_path, decoder)
    report, config = packaged(folder, tmp_path / "out", layout=layout)
    graphs = {graph.name: graph for graph in report.graphs}
    assert config == config_of(folder)
    assert (tmp_path / "out/vision.onnx").read_bytes() == (folder / "vision.onnx").read_bytes()
    assert [graphs[name].report.layers[0].form.padding for name in (decoder, "spare.onnx")] == ["right", "any"]
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == tokens


def test_a_decoder_given_alone_brings_the_graphs_that_the_config_names(tokens, tmp_path):
    folder = with_other_graphs(tmp_path, "decoder/model.onnx")
    packaged(folder / "decoder/model.onnx", tmp_path / "out", layout=None)
    assert {path.name for path in (tmp_path / "out").glob("*.onnx")} == {"model.onnx", "vision.onnx"}
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == tokens


def test_a_whole_folder_is_not_written_for_a_target_that_genai_lacks(tmp_path):
    folder = with_other_graphs(tmp_path, "model.onnx")
    with pytest.raises(UsageError, match="does not run on webgpu-jsep"):
        packaged(folder, tmp_path / "out", layout=None, target="webgpu-jsep", only=("model.onnx",))
    assert not (tmp_path / "out").exists()


def test_each_subfolder_is_written_for_its_own_provider(tmp_path):
    copy_of("genai-llama", tmp_path / "in/cpu")
    edited(copy_of("genai-llama", tmp_path / "in/gpu"), {PROVIDERS: [{"WebGPU": {}}]})
    done = command("fuse", tmp_path / "in", "-o", tmp_path / "out", "--no-verify", "--json")
    assert [graph["report"]["target"] for graph in json.loads(done.stdout)["graphs"]] == ["cpu", "webgpu"]
    assert providers(config_of(tmp_path / "out/gpu")) == [{"WebGPU": {}}]


@pytest.mark.parametrize(("capture", "switch"), [(None, "1"), (False, "0")])
def test_provider_options_are_kept_and_so_is_graph_capture(capture, switch, tmp_path):
    folder = built(tmp_path, {PROVIDERS: [{"webgpu": {"enableGraphCapture": "1", "deviceId": 1}}]})
    report, config = packaged(folder, tmp_path / "out", layout=None, graph_capture=capture)
    assert report.target == "webgpu" and report.layers[0].form.graph_capture == (switch == "1")
    assert providers(config) == [{"webgpu": {"enableGraphCapture": switch, "deviceId": "1"}}]


def test_capture_that_cannot_be_kept_is_turned_off_with_the_reason(tmp_path):
    folder = built(tmp_path, {PROVIDERS: [{"webgpu": {"enableGraphCapture": "1"}}]})
    report, config = packaged(folder, tmp_path / "out", layout=None, padding="any")
    assert warned(report, "Graph capture is turned off: --padding any")
    assert providers(config) == [{"webgpu": {"enableGraphCapture": "0"}}]


@pytest.mark.parametrize(("options", "captures"), [({}, True), ({"enable_graph_capture": "0"}, False)])
def test_directml_captures_unless_it_is_told_not_to(options, captures, tmp_path):
    report, config = packaged(built(tmp_path, {PROVIDERS: [{"dml": options}]}), tmp_path / "out", layout=None)
    assert report.layers[0].form.graph_capture == captures
    assert providers(config) == [{"dml": {"enable_graph_capture": str(int(captures))}}]


def test_a_named_target_replaces_the_provider(tokens, tmp_path):
    folder = built(tmp_path, {PROVIDERS: [{"OpenVINO": {"device_type": "NPU"}}]})
    done = command("fuse", folder, "-o", tmp_path / "out", "--no-verify", "--json", "--target", "cpu")
    assert any("OpenVINO" in warning for warning in json.loads(done.stdout)["warnings"])
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == tokens


def test_a_provider_without_a_kernel_for_the_type_is_kept(tmp_path):
    folder = fixture("genai08-llama-mha-fp32-cuda").parent
    report, config = packaged(folder, tmp_path, layout=None)
    assert report.target == "cpu" and warned(report, "cuda has no GroupQueryAttention")
    assert providers(config) == providers(config_of(folder)) and not config["search"]["past_present_share_buffer"]


def test_a_draft_model_is_not_given_a_shared_buffer_that_it_did_not_have(tmp_path):
    folder = built(tmp_path, {"search.past_present_share_buffer": False})
    assert packaged(folder, tmp_path / "alone")[1]["search"]["past_present_share_buffer"]
    shutil.copy(fixture("optimum-llama"), folder / "draft.onnx")
    edited(folder, {"model.draft": {"filename": "draft.onnx"}})
    assert not packaged(folder, tmp_path / "both")[1]["search"]["past_present_share_buffer"]


def test_a_head_that_shares_the_embeddings_is_a_head(tmp_path):
    folder = fixture("genai-gemma2").parent
    packaged(folder, tmp_path, layout=None)
    assert genai_tokens(tmp_path, PROMPTS[:1], 12) == genai_tokens(folder, PROMPTS[:1], 12)


def test_values_typed_by_hand_get_genais_types(tokens, tmp_path):
    typed = {"model.vocab_size": "160", "model.decoder.head_size": "16", "search.do_sample": "false"}
    length = config_of(BUILT)["search"]["max_length"]
    folder = built(tmp_path, typed | {"search.max_length": float(length), "search.chunk_size": None})
    _, config = packaged(folder, tmp_path / "out", layout=None)
    assert json.dumps(config) == json.dumps(config_of(BUILT))
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == tokens


def test_a_window_that_no_node_keeps_leaves_the_config(tmp_path):
    window = {"window_size": 4, "slide_key_value_cache": False, "slide_inputs": False}
    report, _ = packaged(built(tmp_path, {"model.decoder.sliding_window": window}), tmp_path / "out", layout=None)
    assert warned(report, "sliding_window is taken out")
    assert genai_tokens(tmp_path / "out", PROMPTS[:1], 30) == genai_tokens(BUILT, PROMPTS[:1], 30)


def test_window_sized_caches_can_be_given_up(tmp_path):
    folder = fixture("interfaces/windowed-cache").parent
    report, config = packaged(folder, tmp_path, layout=None, window_cache=False)
    assert warned(report, "sliding_window is taken out") and "sliding_window" not in config["model"]["decoder"]
    assert genai_tokens(tmp_path, PROMPTS[:1], 30) == genai_tokens(folder, PROMPTS[:1], 30)


ENGINE = {"engine": {"static_batching": {"max_batch_size": 2}}}


def test_the_engine_drives_a_builders_model_with_compact_padding_too(tmp_path):
    packaged(BUILT, tmp_path, layout=None, padding="compact")
    assert served(tmp_path, PROMPTS, 6) == served(BUILT, PROMPTS, 6) is not None


def test_a_form_that_the_engine_cannot_drive_raises_there(tmp_path):
    padding = "any"
    report, _ = packaged(BUILT, tmp_path / "out", layout=None, padding=padding)
    assert warned(report, "and raises on them") and served(tmp_path / "out", PROMPTS, 6) is None
    with pytest.raises(UsageError, match="sets that Engine up"):
        packaged(built(tmp_path, ENGINE), tmp_path / "other", layout=None, padding=padding)


@pytest.mark.parametrize("options", [{}, {"do_rotary": False}])
def test_the_engine_drives_the_default_form(options, tmp_path):
    report, _ = packaged(built(tmp_path, ENGINE), tmp_path / "out", layout=None, **options)
    assert not warned(report, "Engine")
    assert served(tmp_path / "out", PROMPTS, 6) == [genai_tokens(BUILT, [prompt], 6)[0] for prompt in PROMPTS]


def test_the_engine_needs_every_tokens_logits(tmp_path):
    with pytest.raises(UsageError, match="reads every token's logits"):
        packaged(built(tmp_path, ENGINE), tmp_path / "out", layout=None, last_token_logits=True)


REFUSED = {
    "no target": ({PROVIDERS: [{"OpenVINO": {}}]}, UsageError, "openvino, for which there is no target"),
    "providers": ({PROVIDERS: "cuda"}, InputError, "'cuda' as provider_options"),
    "pipeline": ({"model.decoder.pipeline": [{"all": {}}]}, UsageError, "a pipeline of graphs"),
    "mask": ({"model.decoder.inputs.attention_mask": "mask"}, UsageError, "'mask' as attention_mask"),
    "logits": ({"model.decoder.outputs.logits": "scores"}, UsageError, "'scores' as logits"),
    "cache": ({"model.decoder.inputs.past_key_names": "k%d"}, UsageError, "names the cache 'past_key_values.0.key'"),
    "vocabulary": ({"model.vocab_size": 100}, UsageError, "100 as vocab_size"),
    "context": ({"model.context_length": None}, InputError, "None as context_length"),
    "no decoder": ({"model.decoder": []}, InputError, "lacks the usual model and decoder"),
}


@pytest.mark.parametrize(("entries", "error", "message"), REFUSED.values(), ids=REFUSED)
def test_a_config_under_which_the_model_would_not_run(entries, error, message, tmp_path):
    with pytest.raises(error, match=message):
        packaged(built(tmp_path, entries), tmp_path / "out", layout=None)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("dynamo-llama-embeds", "or a graph that embeds them"), ("optimum116-llama-merged", "takes one token a step")],
)
def test_a_graph_that_the_config_cannot_run(name, message, tmp_path):
    folder = built(tmp_path)
    shutil.copy(fixture(name), folder / "model.onnx")
    with pytest.raises(UsageError, match=message):
        packaged(folder, tmp_path / "out", layout=None)


def test_names_outside_ascii_stay_readable_to_genai(tokens, tmp_path):
    folder = built(tmp_path, {"model.decoder.outputs.logits": "résultat"})
    onnx.save(renamed(onnx.load(folder / "model.onnx"), {"logits": "résultat"}), folder / "model.onnx")
    packaged(folder, tmp_path / "out", layout=None)
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == tokens


def test_nulls_and_quoted_threads_do_not_reach_genai(tokens, tmp_path):
    options = "model.decoder.session_options"
    entries = {
        f"{options}.log_id": None,
        f"{options}.intra_op_num_threads": "1",
        "model.decoder.inputs.position_ids": None,
    }
    packaged(built(tmp_path, entries), tmp_path / "out")
    assert genai_tokens(tmp_path / "out", PROMPTS, 6) == tokens
    with pytest.raises(InputError, match="has None as type"):
        packaged(edited(tmp_path / "in", {"model.type": None}), tmp_path / "refused")
