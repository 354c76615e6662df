"""The public API and the commands: their results, their JSON and their exit codes."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import onnx
import pytest
from support import command, fixture, gqa_nodes, run

import gqa_fuser

LLAMA = fixture("optimum-llama")
COMMANDS = ["fuse", "inspect", "verify", "unfuse", "dims", "bench", "targets"]


def test_fuse_takes_a_model_in_memory_leaves_it_unchanged_and_prints_nothing(capfd):
    model, stages = onnx.load(LLAMA), []
    before = model.SerializeToString()
    result = gqa_fuser.fuse(model, progress=lambda *step: stages.append(step))
    assert len(gqa_nodes(result.model)) == result.report.fused == 2
    assert gqa_fuser.inspect(model).ok and gqa_fuser.verify(model, result.model).ok
    assert model.SerializeToString() == before and result.report.output is None
    assert ("Verifying", 1, 2) in stages and capfd.readouterr() == ("", "")
    onnx.checker.check_model(result.model)


def test_every_public_name_exists():
    assert all(getattr(gqa_fuser, name) for name in dir(gqa_fuser)) and set(COMMANDS) < set(gqa_fuser.__all__)
    with pytest.raises(AttributeError):
        _ = gqa_fuser.missing


def test_verbose_prints_the_details(tmp_path):
    done = command("fuse", LLAMA.parent, "-o", tmp_path / "out", "--verbose")
    assert done.returncode == 0
    for text in (
        "Fused 2 of 2 attention layers for cpu",
        "4 heads, 2 KV heads, head size 16",
        "padding any, packed QKV",
        "nodes, and had 621.",
        f"Next, see what it gained: gqa-fuser bench {LLAMA.parent} ",
        "largest error",
        "1.22 or later",
        "several new tokens after a past need a batch of 1",
    ):
        assert text in done.stdout
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.onnx"]


def test_inspect_has_a_row_for_each_layer_and_writes_nothing(tmp_path):
    done = command("inspect", fixture("dynamo-gemma2"), "--verbose", cwd=tmp_path)
    header, first, second = done.stdout.splitlines()[:3]
    assert done.returncode == 0 and header.startswith("Layer") and not list(tmp_path.iterdir())
    assert "window 8, softcap 2" in first and "window" not in second and "fuse: padding any" in second


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        (["fuse", LLAMA, "-o", "out.onnx"], "layers fused nodes_before nodes_after max_error restrictions output"),
        (["inspect", LLAMA], "layers hazards warnings oldest_onnxruntime"),
        (["verify", LLAMA, LLAMA], "provider tolerance scenarios"),
        (["unfuse", fixture("genai-llama"), "-o", "out.onnx"], "replaced remaining left verification"),
        (["dims", LLAMA], "findings renamed"),
        (["bench", LLAMA, "--rounds", "1", "--context", "4"], "timings load_seconds"),
        (["targets"], "features targets"),
    ],
    ids=COMMANDS,
)
def test_every_command_prints_json(words, keys, tmp_path):
    report = json.loads(command(*words, "--json", cwd=tmp_path).stdout)
    assert (report["schema_version"], report["command"], report["ok"]) == (1, words[0], True)
    assert set(keys.split()) <= set(report)


@pytest.mark.parametrize(
    ("words", "code", "kind"),
    [(["missing.onnx"], 1, "InputError"), ([LLAMA, "--target", "tpu"], 2, "UsageError")],
)
def test_an_error_is_one_line_or_json_and_debug_shows_its_traceback(words, code, kind, tmp_path):
    words = ["fuse", *words, "-o", tmp_path / "out"]
    done = command(*words, "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["type"], done.stderr) == (code, kind, f"Error: {error['message']}\n")
    assert "Traceback" in command(*words, "--debug").stderr and not list(tmp_path.iterdir())


def test_a_model_without_attention_exits_3(tmp_path):
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 4]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Softmax", ["x"], ["y"])], "classifier", [x], [y])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "model.onnx")
    done = command("fuse", tmp_path, "-o", tmp_path / "out")
    assert done.returncode == 3 and "no attention" in done.stdout and not (tmp_path / "out").exists()


def test_a_terminal_gets_a_progress_bar(tmp_path):
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "gqa_fuser", "fuse", LLAMA, "-o", tmp_path / "out"]
    with subprocess.Popen(words, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        drawn = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while piece := screen.read(4096):
                drawn += piece
    assert b"Writing" in drawn


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example(name):
    assert f"Example: gqa-fuser {name}" in command(name, "--help").stdout


def test_version():
    assert command("--version").stdout == f"gqa-fuser {gqa_fuser.__version__}\n"


def imported_by(code):
    return set(run(sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)").split())


def test_help_loads_nothing_heavy_and_fusing_loads_no_consumer():
    assert not imported_by("import gqa_fuser.cli") & {"numpy", "onnx", "onnxruntime", "sympy"}
    assert "sympy" not in imported_by("import gqa_fuser.api")
    loaded = imported_by(f"import gqa_fuser; gqa_fuser.fuse({str(LLAMA)!r})")
    assert "onnx" in loaded and not loaded & {"torch", "transformers", "optimum", "olive", "onnxruntime_genai"}
