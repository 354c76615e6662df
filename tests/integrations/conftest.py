import os
from pathlib import Path

import pytest
from support import require, require_modules


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of HuggingFaceTB/SmolLM2-135M-Instruct."""
    require_modules("huggingface_hub")
    require(os.environ.get("GQA_FUSER_DOWNLOAD"), "GQA_FUSER_DOWNLOAD=1, to download a model of 0.27 GB")
    from huggingface_hub import hf_hub_download

    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    return [Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)) for name in names][-1].parent


@pytest.fixture(scope="session")
def transformers_5():
    """An environment in which Python imports transformers 5. optimum needs 4."""
    folder = os.environ.get("GQA_FUSER_TRANSFORMERS_5")
    require(folder, "GQA_FUSER_TRANSFORMERS_5, a folder with transformers 5")
    return os.environ | {"PYTHONPATH": folder}
