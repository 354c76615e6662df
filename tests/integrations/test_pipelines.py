"""The recipes of docs/recipes.md and docs/integrations.md, as they are written, each from its own install."""

import json
import re
import shutil
from pathlib import Path

import onnx
import pytest
from support import FIXTURES, op_counts, require_modules
from support.consumers import optimum_seq2seq, plain_tokens, transformers_js_task
from support.picture import save_picture
from support.recipes import Recipes, chapters, installed, sections
from support.speech import RATE, speech

pytestmark = pytest.mark.xdist_group("recipes")
SMOLLM2, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "The capital of France is"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.2}


@pytest.fixture(scope="module")
def recipes(checkpoint, tmp_path_factory):
    """After the first recipe, on a small model with SmolLM2's tokenizer."""
    require_modules("torch", "transformers")
    import torch
    import transformers

    small = tmp_path_factory.mktemp("small")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **SIZES)).save_pretrained(small)
    for path in checkpoint.glob("tokenizer*"):
        shutil.copy(path, small)
    recipes = Recipes(tmp_path_factory.mktemp("recipes"), {SMOLLM2: small})
    assert "The models agree" in recipes.run("Export with optimum, then fuse")
    return recipes


@pytest.fixture
def small_smolvlm(downloads, tmp_path):
    """A small model with SmolVLM's tokenizer and processor."""
    require_modules("torch", "transformers")
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    files = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json"]))
    small = shutil.copytree(files, tmp_path / "small", ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = transformers.AutoConfig.from_pretrained(small)
    config.text_config.update(SIZES | {"head_dim": 16})
    config.vision_config.update({"hidden_size": 16, "intermediate_size": 16})
    config.vision_config.update({"num_attention_heads": 1, "num_hidden_layers": 1})
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(small)
    return small


def greedy_text(recipes, count, model="export/model.onnx"):
    """The prompt and its continuation, from onnxruntime alone."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(recipes.folder / "export/tokenizer.json"))
    prompt = tokenizer.encode(PROMPT).ids
    return tokenizer.decode(prompt + plain_tokens(recipes.folder / model, prompt, count), skip_special_tokens=False)


@pytest.mark.parametrize("title", sections())
def test_a_recipe_states_its_install_and_has_a_test(title):
    assert installed(sections()[title], "pip")[0].startswith(".")
    assert f'"{title}"' in Path(__file__).read_text()


def test_a_recipe_gets_no_more_than_it_installs(tmp_path):
    require_modules("onnx_ir")
    recipe = "```sh\npip install {}\n{}\n```".format
    quantizer = "python -c 'import onnxruntime.quantization.matmul_nbits_quantizer; print(1)'"
    assert Recipes(tmp_path).run_text(recipe(".[quantize]", quantizer)) == "1\n"
    for line, error in (
        (quantizer, "No module named 'onnx_ir'"),
        ("python -c 'import importlib.metadata as m; m.version(\"onnx-ir\")'", "PackageNotFoundError"),
        ("optimum-cli --help", "not found"),
    ):
        with pytest.raises(AssertionError, match=error):
            Recipes(tmp_path).run_text(recipe(".", line))


@pytest.mark.parametrize(
    ("title", "count"), [("Run with optimum", 8), ("Run with onnxruntime-genai", 8), ("Share one cache buffer", 32)]
)
def test_the_text_is_the_exports(recipes, title, count):
    assert recipes.run(title) == greedy_text(recipes, count) + "\n"


def test_a_sequence_that_outgrows_the_shared_buffer_raises(recipes):
    recipes.run("Share one cache buffer")
    with pytest.raises(AssertionError, match="in predict"):
        recipes.run_text(sections()["Share one cache buffer"].replace("capacity=64", "capacity=35"))


def test_speculative_decoding_gives_the_greedy_text(recipes):
    recipes.run("Quantize, then fuse")
    recipes.run("Share one cache buffer")
    text, gains = re.fullmatch(r"(?s)(.*)\nTokens from each step: (.*)\n", recipes.run("Speculative decoding")).groups()
    assert text == greedy_text(recipes, 32)
    assert min(json.loads(gains)) < 3 < max(json.loads(gains))  # guesses were dropped, and guesses were kept


@pytest.mark.parametrize(
    ("title", "name", "product"),
    [
        ("Quantize, then fuse", "int8-fused.onnx", "MatMulInteger"),
        ("Fuse and quantize", "fused-q4.onnx", "MatMulNBits"),
    ],
)
def test_a_quantized_model_is_fused_and_packed(recipes, title, name, product):
    recipes.run(title)
    counts = op_counts(onnx.load(recipes.folder / name))
    assert (counts["GroupQueryAttention"], counts[product]) == (2, 11)
    assert greedy_text(recipes, 2, name).startswith(PROMPT)


def test_the_export_with_torch(recipes):
    recipes.run("Export with torch, and fuse in memory")
    assert greedy_text(recipes, 8, "torch-fused.onnx") == greedy_text(recipes, 8)


def test_a_folder_for_the_browser(recipes):
    recipe = chapters()["transformers.js"]
    printed = recipes.run_text(recipe.replace("YOU/MODEL", str(web := recipes.folder / "web")))
    assert printed == transformers_js_task(web, "chat", "What is the capital of France?", 8, "q4") + "\n"
    assert printed.strip() and len(list(web.glob("onnx/*.onnx"))) == 5


def test_whisper(whisper):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(export := whisper.folder / "whisper")
    features = processor(speech(), sampling_rate=RATE, return_tensors="pt").input_features
    tokens = optimum_seq2seq("SpeechSeq2Seq", export).generate(features, language="en", max_new_tokens=64)
    text = processor.decode(tokens[0], skip_special_tokens=True)
    assert whisper.run("Whisper") == text + "\n" and len(text.split()) > 2


def test_a_vision_language_folder(small_smolvlm, tmp_path):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    picture = save_picture(tmp_path / "picture.png")
    printed = Recipes(tmp_path, {SMOLVLM: small_smolvlm}).run("A vision-language folder")
    given = {"path": str(picture), "question": "What is in this image?"}
    text = transformers_js_task(tmp_path / "smolvlm", "image", given, 24)
    assert printed == text + "\n" and len(set(text.split())) > 5
    graphs = {path.stem: op_counts(onnx.load(path)) for path in tmp_path.glob("smolvlm-fused/onnx/*.onnx")}
    fused = {name: counts["GroupQueryAttention"] for name, counts in graphs.items()}
    assert fused == {"vision_encoder": 0, "embed_tokens": 0, "decoder_model_merged": 2}
