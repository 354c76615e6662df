import os
import shutil
from pathlib import Path

import pytest
from support import require, require_modules
from support.recipes import Recipes
from support.speech import save_wave, speech


@pytest.fixture(scope="session")
def downloads():
    require_modules("huggingface_hub")
    require(os.environ.get("GQA_FUSER_DOWNLOAD"), "GQA_FUSER_DOWNLOAD=1, to download models of 0.8 GB in all")


@pytest.fixture(scope="session")
def checkpoint(downloads):
    """The folder of HuggingFaceTB/SmolLM2-135M-Instruct."""
    from huggingface_hub import hf_hub_download

    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    return [Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)) for name in names][-1].parent


@pytest.fixture(scope="session")
def transformers_5():
    """An environment in which Python imports transformers 5. optimum needs 4."""
    folder = os.environ.get("GQA_FUSER_TRANSFORMERS_5")
    require(folder, "GQA_FUSER_TRANSFORMERS_5, a folder with transformers 5")
    return os.environ | {"PYTHONPATH": folder}


@pytest.fixture(scope="session")
def whisper(downloads, tmp_path_factory):
    """The Whisper recipe, after it has run. Its folder has the export, the fused model and the recording."""
    recipes = Recipes(tmp_path_factory.mktemp("whisper"))
    save_wave(speech(), recipes.folder / "speech.wav")
    recipes.run("Whisper")
    yield recipes
    shutil.rmtree(recipes.folder)
