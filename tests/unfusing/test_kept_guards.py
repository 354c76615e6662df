"""Guards that outlast the operator, since standard nodes would differ from the export too."""

import numpy as np
import pytest
from support import FIXTURES, fixture
from support.decoder import Decoder, open_session, script

import gqa_fuser
from gqa_fuser import Options


@pytest.mark.parametrize("export", [fixture("optimum116-llama-merged"), FIXTURES / "interfaces/no-causal-mask"])
def test_a_graph_for_one_token_a_step_still_raises_on_more(export, tmp_path):
    fused = gqa_fuser.fuse(export, options=Options(verify=False)).model
    report = gqa_fuser.unfuse(fused, path := tmp_path / "unfused.onnx").report
    assert "one_token" in {each.code for each in report.restrictions}
    scenarios = gqa_fuser.verify(export, path).scenarios
    assert "wrong" not in {each.status for each in scenarios} and any("one_token" in each.detail for each in scenarios)


def test_the_next_fusion_reports_the_guards_that_it_inherits(tmp_path):
    options = Options(layout="genai", eos_token_id=(2,), verify=False)
    gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "genai", options)
    gqa_fuser.unfuse(tmp_path / "genai", tmp_path / "unfused", verify=False)
    report = gqa_fuser.fuse(tmp_path / "unfused", path := tmp_path / "again.onnx").report
    assert "right_padding" in {each.code for each in report.restrictions if each.enforced}
    with pytest.raises(Exception, match="right_padding"):
        Decoder(open_session(path)).play(script(np.array([[1, 1, 1], [0, 1, 1]]), []))
