"""What a plain folder's user is told about optimum."""

import json
import shutil

import pytest
from support import folder_fixture

import gqa_fuser
from gqa_fuser import Options


@pytest.mark.parametrize("further_heads", [0, 1])
def test_an_encoder_decoder_whose_head_size_optimum_misjudges(further_heads, tmp_path):
    """flan-t5-small has six heads of 64 channels, and a width of 512."""
    folder = shutil.copytree(folder_fixture("optimum-whisper"), tmp_path / "in")
    own = json.loads((folder / "config.json").read_text())
    heads = own["decoder_attention_heads"] + further_heads
    config = {"model_type": "t5", "is_encoder_decoder": True, "d_model": own["d_model"], "num_heads": heads}
    (folder / "config.json").write_text(json.dumps(config))
    warnings = gqa_fuser.fuse(folder, tmp_path / "out", Options(verify=False)).report.warnings
    assert any("on `model.decoder`" in warning for warning in warnings) == bool(further_heads)
