import shutil

import onnx
import pytest
from support import fixture, folder_fixture, save_external


@pytest.fixture
def whisper(tmp_path):
    return shutil.copytree(folder_fixture("optimum-whisper"), tmp_path / "in")


@pytest.fixture
def pair(tmp_path):
    """A graph for the prompt and one for each later token, whose caches have different names."""
    return shutil.copytree(folder_fixture("hf-llama"), tmp_path / "in")


@pytest.fixture
def published(tmp_path):
    """One decoder in two precisions and an encoder, as on a model hub, with other files around them."""
    root = tmp_path / "in"
    save_external(onnx.load(fixture("optimum-llama")), root / "onnx/model.onnx", "model.onnx_data")
    shutil.copy(fixture("optimum-llama-q4"), root / "onnx/model_q4.onnx")
    save_external(onnx.load(fixture("optimum-bert")), root / "onnx/encoder.onnx", "encoder.weights")
    shutil.copy(fixture("optimum-llama").with_name("config.json"), root)
    (root / "adapters").mkdir()
    (root / "adapters/poetry.onnx_adapter").write_bytes(b"adapter")
    (root / "README.md").write_text("A model")
    (root / ".git").mkdir()
    (root / ".git/HEAD").write_text("main")
    return root
