"""Nothing is lost: not the input, not an earlier output, and nothing in the model that is not attention."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import ROOT, command, contents, fixture, gqa_nodes, having, require, save_external, saving, verdicts

import gqa_fuser
from gqa_fuser import InputError, Options, OutputError, UsageError
from gqa_fuser.files import read, serialize
from gqa_fuser.files.config import Config
from gqa_fuser.layouts import plain

LLAMA, RIGHT = fixture("optimum-llama"), Options(padding="right")


@pytest.fixture
def export(tmp_path):
    save_external(onnx.load(LLAMA), tmp_path / "in/model.onnx", "other.onnx_data")
    shutil.copy(LLAMA.with_name("config.json"), tmp_path / "in")
    return tmp_path / "in"


@pytest.mark.parametrize(
    "output", ["in", "in/model.onnx", "in/other.onnx", "in/new/..", "link", "hard.onnx", "soft.onnx"]
)
def test_the_input_is_never_overwritten(output, export, tmp_path):
    (tmp_path / "link").symlink_to(export)
    (tmp_path / "soft.onnx").symlink_to(export / "model.onnx")
    os.link(export / "model.onnx", tmp_path / "hard.onnx")
    before = contents(tmp_path)
    for call in (gqa_fuser.fuse, gqa_fuser.dims):
        with pytest.raises(UsageError, match="part of the input"):
            call(export, tmp_path / output, force=True)
    assert contents(tmp_path) == before


def test_an_output_beside_the_input(export):
    before = contents(export)
    gqa_fuser.fuse(export / "model.onnx", export / "fused.onnx")
    after = contents(export)
    assert after.items() > before.items() and set(after) - set(before) == {"fused.onnx", "fused.onnx_data"}


@pytest.mark.parametrize("output", ["out", "out/model.onnx"])
def test_an_existing_output_needs_force_and_survives_a_failure(output, export, tmp_path):
    gqa_fuser.fuse(export, tmp_path / output)
    (tmp_path / "out/notes.txt").write_text("mine")
    old = contents(tmp_path / "out")
    with pytest.raises(UsageError, match="Pass --force"):
        gqa_fuser.fuse(export, tmp_path / output, RIGHT)
    with pytest.raises(UsageError, match="float16"):
        gqa_fuser.fuse(export, tmp_path / output, Options(target="cuda"), force=True)
    assert contents(tmp_path / "out") == old
    gqa_fuser.fuse(export, tmp_path / output, RIGHT, force=True)
    new = contents(tmp_path / "out")
    assert new.keys() == old.keys() and new["notes.txt"] == b"mine" and new["model.onnx"] != old["model.onnx"]
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("output", ["out", "out/model.onnx"])
def test_a_genai_config_does_not_outlive_its_model(output, tmp_path):
    export, genai = fixture("optimum-llama"), Options(layout="genai")
    gqa_fuser.fuse(export, tmp_path / "out", genai)
    old = contents(tmp_path / "out")
    with pytest.raises(UsageError, match=r"genai_config\.json was written for"):
        gqa_fuser.fuse(export, tmp_path / output, force=True)
    assert contents(tmp_path / "out") == old
    assert gqa_fuser.fuse(export, tmp_path / "out/other.onnx").report.ok
    assert gqa_fuser.fuse(export, tmp_path / "out", genai, force=True).report.ok


def test_a_write_that_runs_out_of_room(export, tmp_path):
    gqa_fuser.fuse(export, out := tmp_path / "out")
    old = contents(tmp_path)
    done = command(
        "fuse", export, "-o", out, "--force", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2)
    )
    assert done.returncode == 1 and "Check the free space" in done.stderr
    assert contents(tmp_path) == old and not list(tmp_path.rglob(".*"))


def test_a_full_disk(export, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=200k tmpfs {disk}"
    require(shutil.which("unshare") and subprocess.run([*private, mount]).returncode == 0, "a mount namespace")
    fuse = f"{sys.executable} -m gqa_fuser fuse {export} -o {disk}/old.onnx --force"
    lines = f"{mount}; echo old > {disk}/old.onnx; {fuse}; echo $?; ls -A {disk}; cat {disk}/old.onnx"
    done = subprocess.run([*private, lines], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "old.onnx", "old"] and "No space left" in done.stderr


# Writes a model again and again, each time in a process that gets a signal just before one more file operation.
INTERRUPTED = """
import os, shutil, signal, sys
from pathlib import Path
from gqa_fuser.files.config import Config
from gqa_fuser.files import read
from gqa_fuser.layouts import plain
from support.saving import save

new, old, trials, name, number = *map(Path, sys.argv[1:5]), int(sys.argv[5])
model, events = read.load(new), ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
for trial in range(1000):
    out = shutil.copytree(old, trials / str(trial) / "out")
    destination = plain.plain(model, out / name, Config.beside(model.path))
    if os.fork() == 0:
        steps = iter(range(1000))
        def hook(event, arguments):
            if event in events and arguments[1:2] != ("r",) and next(steps) == trial:
                os.kill(os.getpid(), number)
        sys.addaudithook(hook)
        try:
            save(model, destination)
        except KeyboardInterrupt:
            os._exit(130)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status not in (130, -number):
        sys.exit(status)
"""


@pytest.mark.parametrize("name", [".", "model.onnx"], ids=["folder", "file"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_signal_at_any_step_leaves_no_mixed_model_and_loses_nothing(number, name, export, tmp_path):
    def whole(folder):
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        data = {e.value for t in model.graph.initializer for e in t.external_data if e.key == "location"}
        return len(model.graph.node), [(folder / each).read_bytes() for each in data]

    old, new, trials = tmp_path / "old", tmp_path / "new", tmp_path / "trials"
    gqa_fuser.fuse(export, old, Options(packed_qkv=False))
    gqa_fuser.fuse(export, new, RIGHT)
    arguments = [new, old, trials, name, str(int(number))]
    subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], check=True, cwd=ROOT / "tests")
    found = [whole(out) for out in trials.glob("*/out") if (out / "model.onnx").exists()]
    assert len(found) > 5 and found.count(whole(old)) > 1 and found.count(whole(new)) > 1
    assert found.count(whole(old)) + found.count(whole(new)) == len(found)
    between_renames = [trial for trial in trials.iterdir() if not (trial / "out/model.onnx").exists()]
    assert bool(between_renames) == (number == signal.SIGKILL)
    for trial in between_renames:  # restore the earlier output as docs/files.md says
        (aside,) = trial.rglob(".gqa-fuser-*.old")
        assert contents(shutil.copytree(aside, trial / "out", dirs_exist_ok=True)) == contents(old)
    assert number == signal.SIGKILL or not list(trials.rglob(".*"))


@pytest.mark.parametrize("has_other_files", [False, True])
def test_a_rename_that_fails_at_any_step_is_undone(has_other_files, export, tmp_path, monkeypatch):
    gqa_fuser.fuse(export, out := tmp_path / "out", Options(packed_qkv=False, verify=False))
    if has_other_files:
        (out / "notes.txt").write_text("mine")
    old = contents(out)
    model = read.load(export)
    rename = Path.replace

    def save(failing):
        steps = itertools.count()

        def unreliable(source, target):
            if next(steps) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return rename(source, target)

        monkeypatch.setattr(Path, "replace", unreliable)
        saving.save(model, plain.plain(model, out, Config.beside(model.path)))

    for failing in range(6 if has_other_files else 3):
        if has_other_files:  # three files leave and three come
            with pytest.raises(OutputError, match="Input/output error"):
                save(failing)
            assert contents(out) == old
        else:  # a folder that cannot be renamed has its files replaced
            save(failing)
            assert contents(out).keys() == old.keys() and contents(out)["model.onnx"] != old["model.onnx"]
        assert not list(tmp_path.rglob(".*"))


def test_ctrl_c_ends_the_command_with_one_line(tmp_path):
    code = (
        "import os, signal, sys, gqa_fuser.cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job starts with it ignored
        "sys.addaudithook(lambda event, a: event == 'open' and '.gqa-fuser-' in str(a[0]) and 'w' in (a[1] or '')"
        " and os.kill(os.getpid(), signal.SIGINT))\n"
        "gqa_fuser.cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "fuse", LLAMA, "-o", tmp_path / "out"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"Error: Interrupted.\n") and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["optimum116-llama-merged", "genai-llama-int4", "torchscript-llama-functions"])
def test_the_same_input_gives_the_same_bytes(name, tmp_path):
    for seed in "12":
        done = command("fuse", fixture(name), "-o", tmp_path / seed, env=os.environ | {"PYTHONHASHSEED": seed})
        assert done.returncode == 0
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_an_input_that_changes_meanwhile_is_noticed(export, tmp_path):
    def replace_data(stage, *_):
        if stage == "Writing":
            (data := export / "other.onnx_data").write_bytes(bytes(data.stat().st_size))

    with pytest.raises(InputError, match="changed while it was in use"):
        gqa_fuser.fuse(export, tmp_path / "out", progress=replace_data)
    assert not (tmp_path / "out").exists()


def test_an_output_too_large_for_protobuf_gets_aligned_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(serialize, "PROTOBUF_LIMIT", 10**6)
    gqa_fuser.fuse(LLAMA, path := tmp_path / "fused.onnx", Options(padding="right", max_positions=40_000))
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    entries = [{entry.key: entry.value for entry in tensor.external_data} for tensor in tensors if tensor.external_data]
    assert {entry["location"] for entry in entries} == {"fused.onnx_data"}
    assert [int(entry["offset"]) % 2**16 for entry in entries if int(entry["length"]) > 2**20] == [0, 0]
    assert {"single", "long"} <= having("ok", verdicts("optimum-llama", path))


@pytest.mark.parametrize("lean", [False, True])
def test_everything_that_is_not_attention_survives(lean, tmp_path):
    model = onnx.load(LLAMA)
    graph, head = model.graph, model.graph.node[-1]
    model.ir_version, model.domain, model.model_version = 10, "org.example", 7
    for number, each in enumerate((model, graph, head, graph.input[0], graph.output[0], graph.initializer[0])):
        each.doc_string = f"doc {number}"
        each.metadata_props.add(key="key", value=f"value {number}")
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="logits")
    model.opset_import.append(helper.make_opsetid("local", 1))
    for overload in ("Neg", "Abs"):
        body = [helper.make_node(overload, ["x"], ["y"])]
        model.functions.append(
            helper.make_function("local", "F", ["x"], ["y"], body, model.opset_import[:1], overload=overload)
        )
        graph.node.append(helper.make_node("F", ["optional"], [overload], domain="local", overload=overload))
        graph.output.append(helper.make_tensor_value_info(overload, TensorProto.FLOAT, [600]))
    graph.input.append(helper.make_tensor_value_info("optional", TensorProto.FLOAT, [600]))
    graph.initializer.extend(
        [
            numpy_helper.from_array(np.arange(600, dtype=np.float32), "optional"),
            TensorProto(
                name="float8", data_type=TensorProto.FLOAT8E4M3FNUZ, dims=[2000], raw_data=bytes(range(200)) * 10
            ),
            TensorProto(name="int4", data_type=TensorProto.INT4, dims=[3999], raw_data=bytes(range(200)) * 10),
        ]
    )
    onnx.save(model, tmp_path / "model.onnx")
    gqa_fuser.fuse(tmp_path / "model.onnx", tmp_path / "fused.onnx", Options(packed_qkv=False, lean=lean))
    fused = onnx.load(tmp_path / "fused.onnx")

    assert len(gqa_nodes(fused)) == 2 and fused.metadata_props.pop().key == "gqa_fuser"
    assert fused.opset_import.pop().domain == "com.microsoft"
    assert all(node in fused.graph.node for node in (head, *graph.node[-2:]))
    for each in (model, fused):
        each.graph.ClearField("node")
    if lean:  # unused weights go, and constants join the others
        assert all(tensor in fused.graph.initializer for tensor in graph.initializer[:-2])
        for each in (model, fused):
            each.graph.ClearField("initializer")
    assert fused == model
