"""What calibration and the loss run on: real beginnings, and the outputs of the graphs beside the model."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import FIXTURES, fixture, folder_fixture, require_modules
from support.genai import copy_of
from support.partners import (
    END,
    START,
    TURN,
    embedder,
    graph,
    normal,
    text_encoder,
    text_of,
    tower,
    with_graphs,
    with_tokenizer,
)

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.analysis.derive import derive
from gqa_fuser.callers import ANYONE
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import load
from gqa_fuser.ir.settings import Settings
from gqa_fuser.quantization.samples import Samples
from gqa_fuser.text.verify import loss_text
from gqa_fuser.verification.samples import audio, sampler
from gqa_fuser.verification.samples.passages import CALIBRATION, HELD_OUT
from gqa_fuser.verification.samples.prompts import OPEN, Prompts

WHISPER = folder_fixture("optimum-whisper")
INT4 = Options(precision="int4")
CHAT = "{{ bos_token }}{% for m in messages %}<turn>{{ m.content }}{% endfor %}{{ '<turn>' * add_generation_prompt }}"
QUESTION = "Why do plants need light?"


def samples_and_facts(path):
    facts = derive(load(path))
    return Samples(facts, Settings(Options(), ANYONE, Config.beside(path))), facts


def fed(path, *names):
    """The values that each of these inputs has in the samples, step by step."""
    samples, facts = samples_and_facts(path)
    seen = {name: [] for name in names}
    samples.observe([facts.index.main.tensors[name] for name in names], lambda t, values: seen[t.name].append(values))
    return seen[names[0]] if len(names) == 1 else seen.values()


def rows_of(folder):
    return [text_of(row) for batch in fed(folder / "model.onnx", "input_ids") for row in batch]


def width_of(path, name):
    return (
        next(each for each in onnx.load(path).graph.input if each.name == name).type.tensor_type.shape.dim[2].dim_value
    )


@pytest.fixture
def llama(tmp_path):
    return copy_of("optimum-llama", tmp_path / "in", generation_config={"bos_token_id": START, "eos_token_id": END})


@pytest.fixture
def translator(tmp_path):
    """Whisper's three decoders behind an encoder of text."""
    shutil.copytree(WHISPER, folder := tmp_path / "in")
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 7, "eos_token_id": END}))
    width = width_of(folder / "decoder_model.onnx", "encoder_hidden_states")
    return with_tokenizer(with_graphs(folder, encoder_model=text_encoder(width)), adds=("", "</s>"))


@pytest.mark.parametrize(
    ("files", "start"),
    [
        ({"config": {"bos_token_id": 9}}, 9),
        ({"config": {"text_config": {"bos_token_id": "9"}}}, 9),
        ({"config": {"bos_token_id": 9}, "generation_config": {"bos_token_id": 11}}, 11),
        ({"config": {"bos_token_id": 9}, "generation_config": {"bos_token_id": 5000}}, 9),
        ({"config": {}, "tokenizer_config": {"bos_token": "<b>", "added_tokens_decoder": {"12": "<b>"}}}, 12),
    ],
)
def test_rows_begin_with_the_start_token(files, start, tmp_path):
    rows, *_ = fed(copy_of("optimum-llama", tmp_path / "in", **files) / "model.onnx", "input_ids")
    assert (rows[:, 0] == start).all() and len(np.unique(rows)) > 30


@pytest.mark.parametrize("home", ["tokenizer_config", "named", "jinja", "parts"])
def test_rows_begin_with_the_chat_template(home, llama):
    templates = {
        "tokenizer_config": CHAT,
        "named": [{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHAT}],
        "parts": CHAT.replace("{{ m.content }}", "{% generation %}{{ m.content[0].text }}{% endgeneration %}"),
    }
    with_tokenizer(llama, chat_template=templates.get(home))
    if home == "jinja":
        (llama / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf" + CHAT.encode() + b"\r\n")
    chat, _, marked, plain, specials = rows_of(llama)
    assert chat.startswith(f"<s><turn>{QUESTION}<turn>")
    assert marked.startswith("<s>The") and plain.startswith("Mar")
    assert all(token in specials for token in ("</s>", "<turn>", "<image>", "<unk>"))


def test_a_start_token_that_the_tokenizer_adds_is_in_every_row_once(llama):
    rows = rows_of(with_tokenizer(llama, adds=("<turn>", "</s>")))
    assert [row[:9] for row in rows[:2]] == ["<turn>The", "<turn>Mar"]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("chat_template.jinja", "{% for %}", "chat template fails"),
        ("chat_template.jinja", "{{ raise_exception('No system prompt') }}", "No system prompt"),
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "unsafe"),
        ("chat_template.jinja", "{% for i in range(99999) %}{{ messages }}{% endfor %}", "over 65,536 characters"),
        ("tokenizer.json", "{}", "Cannot read"),
        ("tokenizer.json", json.dumps({"model": {"type": "BPE", "vocab": {"a": 900}, "merges": []}}), "token 900"),
        ("generation_config.json", "{", "not readable JSON"),
    ],
)
def test_a_file_that_cannot_be_used_is_passed_over_and_named(name, content, problem, llama):
    (with_tokenizer(llama) / name).write_text(content)
    samples, _ = samples_and_facts(llama / "model.onnx")
    assert samples.calibration.tokens == 256 and [each for each in samples.problems if problem in each]


def test_a_tokenizer_that_has_more_tokens_than_the_model_is_passed_over(llama):
    content = json.loads((with_tokenizer(llama) / "tokenizer.json").read_text())
    content["model"]["vocab"]["T"] = 900
    (llama / "tokenizer.json").write_text(json.dumps(content))
    report = gqa_fuser.fuse(llama, options=INT4).report
    assert report.loss.text == "sampled" and [each for each in report.warnings if "token 900" in each]


@pytest.mark.parametrize(
    ("entries", "is_english", "expected"),
    [
        ({}, True, [7]),
        ({"forced_bos_token_id": 20}, True, [7, 20]),
        ({"forced_decoder_ids": [[1, None], [2, 21]], "no_timestamps_token_id": 22}, True, [7, OPEN, 21, 22]),
        ({"forced_decoder_ids": [[1, 22]], "no_timestamps_token_id": 22, "is_multilingual": False}, True, [7, 22]),
        ({"lang_to_id": {"<|en|>": 20}, "task_to_id": {"transcribe": 21}}, True, [7, 20, 21]),
        ({"lang_to_id": {"<|en|>": 20}, "task_to_id": {"transcribe": 21}}, False, [7, OPEN, 21]),
    ],
)
def test_the_forced_prompt(entries, is_english, expected):
    config = Config(entries={"decoder_start_token_id": 7, "bos_token_id": 1, **entries})
    assert Prompts(config, 128, []).decoder_start(is_english) == expected


def test_an_encoder_reads_passages_and_a_reranker_pairs(tmp_path):
    folder = with_tokenizer(copy_of("optimum-bert", tmp_path / "in"), adds=("<s>", "</s>"))
    ids, types = fed(folder / "model.onnx", "input_ids", "token_type_ids")
    assert text_of(ids[0][0]).startswith("<s>The harbour was") and not types[0].any()
    assert text_of(ids[1][types[1] == 0]) == f"<s>{QUESTION}</s>" and text_of(ids[1][types[1] == 1])[:6] == "Plants"
    samples, facts = samples_and_facts(folder / "model.onnx")
    loss = samples.loss(facts)
    assert (loss.text, loss.made_up, samples.why_uncalibrated) == ("built-in", (), None)
    assert not {*CALIBRATION.written, *CALIBRATION.spoken} & {*HELD_OUT.written, *HELD_OUT.spoken}


def test_each_decoder_gets_what_the_graphs_before_it_give(translator):
    def run(name, **feeds):
        session = ort.InferenceSession(translator / f"{name}.onnx")
        return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))

    ids, states = (steps[0] for steps in fed(translator / "decoder_model.onnx", "input_ids", "encoder_hidden_states"))
    source = np.array([[ord(each) for each in CALIBRATION.written[0].text[: states.shape[1]]]])
    np.testing.assert_allclose(states[:1], run("encoder_model", input_ids=source)["last_hidden_state"], atol=1e-6)
    assert (ids[:, 0] == 7).all()
    presents = run("decoder_model", input_ids=ids[:, :1], encoder_hidden_states=states)
    names = [f"past_key_values.1.{kind}.value" for kind in ("decoder", "encoder")]
    for name, steps in zip(names, fed(translator / "decoder_with_past_model.onnx", *names), strict=True):
        np.testing.assert_allclose(steps[0], presents[name.replace("past_key_values", "present")], atol=1e-5)
    branches, crossing = fed(translator / "decoder_model_merged.onnx", "use_cache_branch", names[1])
    first_later = [bool(each) for each in np.ravel(branches)].index(True)
    np.testing.assert_allclose(crossing[first_later], presents["present.1.encoder.value"], atol=1e-5)
    assert not branches[0]


def test_both_branches_of_a_merged_decoder_are_calibrated(translator):
    samples, facts = samples_and_facts(translator / "decoder_model_merged.onnx")
    products = [node for node in facts.index.nodes() if node.op == "MatMul" and not facts.is_data(node.required(1))]
    assert len({node.scope for node in products}) == 2
    assert all(samples.calibration.channels.get(node.required(0)).squares.all() for node in products)


def test_the_loss_of_a_folder_is_that_on_its_encoders_states(translator, tmp_path):
    report = gqa_fuser.fuse(translator, out := tmp_path / "out", INT4).report
    losses = {graph.name: graph.report.loss for graph in report.graphs}
    assert losses.pop("encoder_model.onnx").measure == "relative error"
    assert {(loss.text, loss.made_up) for loss in losses.values()} == {("sampled", ())} and len(losses) == 3

    random = np.random.default_rng(0)
    states = normal(8, 50, width_of(translator / "decoder_model.onnx", "encoder_hidden_states"), spread=0.1)
    feeds = {"input_ids": random.integers(3, 128, (8, 32)), "encoder_hidden_states": states.astype(np.float32)}
    logits = (ort.InferenceSession(each / "decoder_model.onnx").run(["logits"], feeds)[0] for each in (translator, out))
    exact, lossy = (each - np.log(np.exp(each).sum(axis=-1, keepdims=True)) for each in logits)
    divergence = (np.exp(exact) * (exact - lossy)).sum(axis=-1).mean()
    assert all(0.5 < loss.divergence / divergence < 2 for loss in losses.values())
    verified = gqa_fuser.verify(translator, out, lossy=True, only=["decoder_with_past_model.onnx"]).loss
    assert verified.divergence == pytest.approx(losses["decoder_with_past_model.onnx"].divergence, rel=0.05)


@pytest.mark.parametrize("precision", ["int4", "w8a8"])
def test_a_decoders_loss_includes_that_of_its_encoder(precision, translator, tmp_path):
    name = "decoder_model_merged.onnx"
    report = gqa_fuser.fuse(translator, out := tmp_path / "out", Options(precision=precision)).report
    (together,) = (graph.report.loss.divergence for graph in report.graphs if graph.name == name)
    alone = gqa_fuser.verify(translator / name, out / name, lossy=True).loss.divergence
    verified = gqa_fuser.verify(translator, out, lossy=True, only=[name]).loss.divergence
    assert together == pytest.approx(verified, rel=1e-5) and together != pytest.approx(alone, rel=1e-4)

    encoder = onnx.load(out / "encoder_model.onnx")
    encoder.graph.node.append(onnx.helper.make_node("Neg", ["right"], [encoder.graph.output[0].name]))
    encoder.graph.node[-2].output[0] = "right"
    onnx.save(encoder, out / "encoder_model.onnx")
    assert gqa_fuser.verify(translator, out, lossy=True, only=[name]).loss.divergence > together + 0.005


def test_the_encoders_mask_hides_the_padding_of_its_states(tmp_path):
    text = """decoder (int64[batch, new] input_ids, float[batch, keys, 32] states, int64[batch, keys] mask)
        => (float[batch, new, 128] logits) {
        rows = Gather(table, input_ids)
        query = MatMul(rows, weight)
        key = MatMul(states, weight)
        turned = Transpose<perm = [0, 2, 1]>(key)
        scores = MatMul(query, turned)
        axis = Constant<value_ints = [1]>()
        spread = Unsqueeze(mask, axis)
        visible = Cast<to = 9>(spread)
        masked = Where(visible, scores, lowest)
        shares = Softmax(masked)
        mixed = MatMul(shares, key)
        logits = MatMul(mixed, head)
    }"""
    decoder = graph(text, table=normal(128, 32), weight=normal(32, 32), head=normal(32, 128), lowest=-1e9)
    folder = with_tokenizer(with_graphs(tmp_path, decoder=decoder, encoder=text_encoder(32)))
    states, mask = (steps[0] for steps in fed(folder / "decoder.onnx", "states", "mask"))
    assert mask[0].sum() == len(CALIBRATION.written[0].text) and not mask.all()
    assert (states.any(axis=-1) == mask).all()


@pytest.mark.parametrize("encoder", ["absent", "too wide", "raising"])
def test_without_a_fitting_encoder_the_states_are_noise_and_no_loss_is_called_large(encoder, translator, monkeypatch):
    path = translator / "decoder_with_past_model.onnx"
    model = text_encoder(
        width_of(translator / "decoder_model.onnx", "encoder_hidden_states") + 8 * (encoder == "too wide")
    )
    if encoder == "raising":
        model.graph.node[0].input[1] = "past_the_table"
        model.graph.node.insert(0, onnx.helper.make_node("Mul", ["input_ids", "input_ids"], ["past_the_table"]))
    with_graphs(translator, encoder_model=model)
    if encoder == "absent":
        (translator / "encoder_model.onnx").unlink()
    monkeypatch.setitem(gqa_fuser.whole_model._LARGE, "KL divergence", 0)
    report = gqa_fuser.fuse(path, options=INT4).report
    assert report.loss.made_up == ("noise",) and "made-up inputs (noise)" in loss_text(report.loss)
    assert [("does not run together" in each) for each in report.warnings] == [True] * (encoder == "raising")


def test_a_large_loss_on_real_inputs_is_called_so(monkeypatch):
    monkeypatch.setitem(gqa_fuser.whole_model._LARGE, "KL divergence", 0)
    assert "The loss is large" in gqa_fuser.fuse(fixture("optimum-llama"), options=INT4).report.warnings[0]


def test_a_vision_language_decoder_gets_embeddings_and_an_images_features(tmp_path):
    folder = copy_of("dynamo-llama-embeds", tmp_path / "in", config={"image_token_id": 4})
    width = width_of(folder / "model.onnx", "inputs_embeds")
    part = "{{ '<image>' if part.type == 'image' else part.text }}"
    with_tokenizer(folder, chat_template="<turn>{% for part in messages[0].content %}" + part + "{% endfor %}")
    with_graphs(folder, embed_tokens=embedder(width), vision_encoder=tower(width))
    table = onnx.numpy_helper.to_array(embedder(width).graph.initializer[0])
    text, image, _ = fed(folder / "model.onnx", "inputs_embeds")
    assert (text[0, 0] == table[TURN]).all() and all((row == table).all(axis=1).any() for row in text[0])
    is_token = [(row == table).all(axis=1).any() for row in image[0]]
    assert is_token[:5] == [True, False, False, False, True] and all(is_token[5:])
    loss = gqa_fuser.fuse(folder / "model.onnx", options=INT4).report.loss
    assert (loss.text, loss.made_up) == ("sampled", ("drawn images",)) and loss.divergence > 0


def test_a_tower_gets_images_in_the_processors_scale(tmp_path):
    folder = with_graphs(tmp_path, model=tower(32))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [2] * 3, "image_std": [0.1] * 3}))
    pixels = np.array(fed(folder / "model.onnx", "pixel_values"))
    assert -20 <= pixels.min() < pixels.max() <= -10 and pixels.std() > 1
    loss = gqa_fuser.fuse(folder, options=Options(precision="int8")).report.loss
    assert (loss.measure, loss.made_up) == ("relative error", ("drawn images",)) and 0 < loss.divergence < 0.05


def test_speech_is_in_the_form_that_whispers_own_processor_gives():
    require_modules("transformers")
    from transformers import WhisperFeatureExtractor

    wave = normal(16000, spread=0.1) * np.hanning(16000)
    expected = WhisperFeatureExtractor()(wave, sampling_rate=16000).input_features[0]
    np.testing.assert_allclose((audio.log_mel(wave, 16000, 80, 3000) + 4) / 4, expected, atol=1e-3)


def test_an_audio_encoder_gets_speech_and_then_silence():
    first, second = fed(WHISPER / "encoder_model.onnx", "input_features")
    assert first.shape == (1, 80, 3000) and np.ptp(first) == pytest.approx(2) and (first != second).any()
    assert first[..., :1000].std() > 0.3 and np.ptp(first[..., 2000:]) == 0


@pytest.mark.parametrize("name", ["recent/hf-granitemoehybrid", "dynamo-phi3-longrope"])
def test_samples_keep_to_what_the_model_can_take(name, tmp_path):
    """One takes at most 16 tokens a step. The other's guard raises where its angles change."""
    options = Options(kv_cache="int8", layout="genai" if "longrope" in name else None)
    assert gqa_fuser.fuse(FIXTURES / name, tmp_path / "out", options).report.loss.text == "sampled"


def test_a_large_model_is_never_held_whole_if_there_is_text_for_it(llama, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_KEPT_BYTES", 0)
    texts = [gqa_fuser.fuse(llama, options=Options(precision=each)).report.loss.text for each in ("fp16", "int4")]
    assert texts == ["random", "sampled"]
    assert gqa_fuser.fuse(with_tokenizer(llama), options=INT4).report.loss.text == "built-in"


def test_a_large_decoder_repeats_what_its_encoder_has_read(translator, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_KEPT_BYTES", 0)
    ids, *_ = fed(translator / "decoder_model.onnx", "input_ids")
    assert ids[0, 0] == 7 and text_of(ids[0, 1:]).startswith("The harbour")
    samples, facts = samples_and_facts(translator / "decoder_with_past_model.onnx")
    assert samples.loss(facts).tokens == 4 * len(HELD_OUT.written)
