"""--verbose says what was tried and why it failed. --debug saves the cut that failed, ready to run."""

import json
import logging
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
from support import command, fixture
from support.synthetic import Variant, build, save
from typer.testing import CliRunner

import gqa_fuser
from gqa_fuser import VerificationError, cli
from gqa_fuser.lower.nodes.emit import _Emitter as Emitter


def run_saved(folder, name):
    return ort.InferenceSession(folder / f"{name}.onnx").run(None, dict(np.load(folder / f"{name}.npz")))


def test_verbose_traces_on_stderr_and_leaves_the_report_as_it_is(tmp_path):
    model = build(Variant(twist="far_blocks"))
    next(node for node in model.graph.node if node.op_type == "Softmax").name = "soft\x1b[2Jmax"
    path = save(model, tmp_path)
    quiet, traced = command("inspect", path, "--json"), command("inspect", path, "--json", "--verbose")
    assert quiet.stderr == "" and json.loads(quiet.stdout) == json.loads(traced.stdout)
    assert re.search(r"tried .* padding and a window: no, it applies Div to positions", traced.stderr)
    assert "soft\\x1b[2Jmax" in traced.stderr and "\x1b" not in traced.stderr


def test_the_api_traces_through_logging(caplog):
    with caplog.at_level(logging.DEBUG, "gqa_fuser"):
        gqa_fuser.inspect(build(Variant(twist="tiled_heads")))
    assert any("is left [head_mapping]: the query heads read" in message for message in caplog.messages)


def test_debug_saves_the_cut_of_a_refused_layer(tmp_path):
    path = save(build(Variant(twist="lookahead")), tmp_path)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert command("inspect", path, env=environment).returncode == 3 and not list(tmp_path.glob("gqa-fuser-cut-*"))
    done = command("inspect", path, "--debug", env=environment)
    (folder,) = tmp_path.glob("gqa-fuser-cut-*")
    assert str(folder) in done.stderr and "later tokens" in (folder / "reason.txt").read_text()
    assert run_saved(folder, "cut")


def test_debug_saves_both_versions_of_a_layer_that_fails_verification(monkeypatch, tmp_path):
    correct = Emitter._with_constants
    monkeypatch.setattr(Emitter, "_with_constants", lambda *given: replace(correct(*given), scale=0.5))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    words = ["fuse", str(fixture("optimum-llama")), "-o", str(tmp_path / "out"), "--debug"]
    assert isinstance(CliRunner().invoke(cli.app, words).exception, VerificationError)
    (folder,) = Path(tmp_path).glob("gqa-fuser-cut-*")
    original, fused = (run_saved(folder, name)[0] for name in ("original", "fused"))
    assert original.shape == fused.shape and not np.allclose(original, fused, atol=1e-2)
