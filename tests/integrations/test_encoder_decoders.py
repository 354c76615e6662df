"""optimum-cli's default exports of whisper-tiny and t5-small, each fused with one command, in both consumers."""

import copy
import filecmp
import re
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import command, op_counts
from support.consumers import arranged_for_transformers_js, optimum_seq2seq, transformers_js_task
from support.recipes import Recipes, chapters
from support.speech import RATE, save_wave, speech, spoken
from support.web_page import Page

pytestmark = pytest.mark.xdist_group("recipes")
DECODERS = ["decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"]
TEXTS = [
    "translate English to German: The old house by the river has a red door.",
    "translate English to French: The sun is very hot.",
]
WORDS = ["Haus", "soleil"]  # one of each translation
T5 = """```sh
pip install ".[optimum]"
optimum-cli export onnx --model google-t5/t5-small t5/
gqa-fuser fuse t5/ -o t5-fused/
```"""
each_decoder = pytest.mark.parametrize("merged", [True, False], ids=["merged", "unmerged"])


@pytest.fixture(scope="module")
def t5(downloads, tmp_path_factory):
    recipes = Recipes(tmp_path_factory.mktemp("t5"))
    recipes.run_text(T5)
    yield recipes
    shutil.rmtree(recipes.folder)


@pytest.fixture(scope="module")
def heard(whisper):
    """The encoder's output. That graph is copied, and takes longer than the decoding."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(export := whisper.folder / "whisper")
    features = processor(speech(), sampling_rate=RATE, return_tensors="pt").input_features
    return optimum_seq2seq("SpeechSeq2Seq", export).encoder(features, attention_mask=None)


@pytest.fixture
def scratch(tmp_path):
    """pytest keeps its folders, and these hold up to a gigabyte."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def same_tokens(kind, export, merged, batches):
    """The export's tokens for each batch, greedy and with beams. The fused folder must give them too."""
    before = optimum_seq2seq(kind, export, use_merged=merged)
    expected = generations(before, batches)
    after = optimum_seq2seq(kind, f"{export}-fused", use_merged=merged)
    assert before.decoder.is_merged == after.decoder.is_merged == merged
    for binding in (False, True):
        after.use_io_binding = binding
        assert after.decoder.use_io_binding == binding
        assert generations(after, batches) == expected
    return expected


def generations(model, batches):
    """Beam search changes its arguments, and torch's idle threads spin."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [model.generate(**copy.deepcopy(batch), num_beams=n).tolist() for batch in batches for n in (1, 2)]
    finally:
        torch.set_num_threads(threads)


def for_transformers_js(export, scratch):
    """The unfused folder and the fused one. It runs only the merged decoder."""
    done = command("fuse", export, "-o", scratch / "fused", "--layout", "transformers.js", "--only", "*merged*")
    assert done.returncode == 0, done.stdout + done.stderr
    assert b"GroupQueryAttention" in (scratch / "fused/onnx/decoder_model_merged.onnx").read_bytes()
    return arranged_for_transformers_js(export, scratch / "unfused"), scratch / "fused"


@pytest.mark.parametrize(("name", "layers"), [("whisper", 4), ("t5", 6)])
def test_every_decoder_is_fused_and_the_rest_is_copied(name, layers, request):
    folder = request.getfixturevalue(name).folder
    export, fused = folder / name, folder / f"{name}-fused"
    assert {path.name for path in fused.iterdir()} == {path.name for path in export.iterdir()}
    changed = [path.name for path in export.iterdir() if not filecmp.cmp(path, fused / path.name, shallow=False)]
    assert sorted(changed) == DECODERS
    counts = [op_counts(onnx.load(fused / decoder))["GroupQueryAttention"] for decoder in DECODERS]
    assert counts == [layers, 2 * layers, layers]


@each_decoder
def test_optimum_hears_the_same_words(whisper, heard, merged):
    batch = {"encoder_outputs": heard, "language": "en", "max_new_tokens": 10}
    for (tokens,) in same_tokens("SpeechSeq2Seq", whisper.folder / "whisper", merged, [batch]):
        assert len(set(tokens)) > 3


@each_decoder
def test_optimum_gives_the_same_translations(t5, merged):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(export := t5.folder / "t5")
    single, padded = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (TEXTS[:1], TEXTS))
    assert not padded.attention_mask.all()
    batches = [{**inputs, "max_new_tokens": 12} for inputs in (single, padded)]
    for rows in same_tokens("Seq2SeqLM", export, merged, batches):
        assert all(word in text for word, text in zip(WORDS, tokenizer.batch_decode(rows), strict=False))


def test_transformers_js_hears_the_same_words(whisper, scratch):
    folders = for_transformers_js(whisper.folder / "whisper", scratch)
    before, after = (transformers_js_task(folder, "speech", speech().tolist(), 10) for folder in folders)
    assert after == before and len(before.split()) > 2


def test_transformers_js_gives_the_same_translations(t5, scratch):
    folders = for_transformers_js(t5.folder / "t5", scratch)
    before, after = (transformers_js_task(folder, "text_to_text", TEXTS, 16) for folder in folders)
    assert after == before and all(word in text for word, text in zip(WORDS, before, strict=True))


def plain_transcript(export, samples):
    """The export's greedy text, from transformers' features and onnxruntime alone."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(export)
    features = processor(samples, sampling_rate=RATE).input_features
    (states,) = ort.InferenceSession(export / "encoder_model.onnx").run(None, {"input_features": features})
    decoder = ort.InferenceSession(export / "decoder_model.onnx")
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens = processor.tokenizer.convert_tokens_to_ids(prompt)
    while tokens[-1] != processor.tokenizer.eos_token_id:
        (logits,) = decoder.run(["logits"], {"input_ids": np.array([tokens]), "encoder_hidden_states": states})
        tokens.append(int(logits[0, -1].argmax()))
    return processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("options", ["", " --precision int4"])
def test_genai_transcribes_a_file(whisper, scratch, options):
    """The manual's recipe, with the export that is there already."""
    save_wave(samples := spoken("The sun is very hot today."), scratch / "speech.wav")
    (scratch / "whisper").symlink_to(export := whisper.folder / "whisper")
    recipe = re.sub("optimum-cli .*\n", "", chapters()["Whisper in onnxruntime-genai"])
    printed = Recipes(scratch).run_text(recipe.replace("--layout genai\n", f"--layout genai{options}\n"))
    assert printed == plain_transcript(export, samples) + "\n" and "sun is very hot" in printed
    assert ("MatMulNBits" in op_counts(onnx.load(scratch / "whisper-genai/encoder.onnx"))) == bool(options)


def test_genai_gets_no_folder_of_t5(t5, scratch):
    done = command("fuse", t5.folder / "t5", "-o", scratch / "genai", "--layout", "genai")
    assert done.returncode == 2 and "built like Whisper" in done.stderr and not (scratch / "genai").exists()


def for_the_browser(export, scratch, precision):
    done = command("fuse", export, "-o", scratch / "web", "--layout", "transformers.js", "--precision", precision)
    assert done.returncode == 0, done.stdout + done.stderr
    return scratch / "web"


def test_a_page_transcribes_a_spoken_sentence(whisper, scratch):
    samples = spoken(sentence := "The weather is very nice today.").tolist()
    web = for_the_browser(whisper.folder / "whisper", scratch, "all")
    with Page() as page:
        for options, suffix in (({}, "_quantized"), ({"dtype": "q4"}, "_q4")):
            assert page.run(web, "speech", samples, 16, **options).strip().lower() == sentence.lower()
            assert page.opened == [f"decoder_model_merged{suffix}.onnx", f"encoder_model{suffix}.onnx"]
    assert sum(path.stat().st_size for path in web.glob("onnx/*_quantized.onnx")) < 48e6


def test_a_page_translates(t5, scratch):
    web = for_the_browser(t5.folder / "t5", scratch, "int8")
    with Page() as page, page.load(web, "translation") as translate:
        assert all(word in translate(text, 16) for word, text in zip(WORDS, TEXTS, strict=True))
