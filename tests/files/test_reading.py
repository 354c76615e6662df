"""Files as people have them are fused, and bad input gets one clear message and no output."""

import os
import random
import resource
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import command, fixture, having, save_external, verdicts
from support.synthetic import build

import gqa_fuser
from gqa_fuser import InputError
from gqa_fuser.graph import limits

LLAMA = fixture("optimum-llama")


def snapshot(folder):
    """A Hugging Face cache: every file is a link into a folder of blobs."""
    save_external(onnx.load(LLAMA), folder / "real/model.onnx", "model.onnx_data")
    shutil.copy(LLAMA.with_name("config.json"), folder / "real")
    (folder / "blobs").mkdir()
    (root := folder / "snapshots/main").joinpath("onnx").mkdir(parents=True)
    for number, path in enumerate(sorted((folder / "real").iterdir())):
        link = root / path.name if path.suffix == ".json" else root / "onnx" / path.name
        link.symlink_to(os.path.relpath(path.rename(folder / f"blobs/{number:040x}"), link.parent))
    return root


def one_file_each(folder):
    model = onnx.load(LLAMA)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    return folder


def other_scripts(folder):
    return save_external(onnx.load(LLAMA), folder / "моя модель 模型/decoder (1).ONNX", "gewichte für alle.bin").parent


def unsorted(folder):
    model = onnx.load(LLAMA)
    nodes = random.Random(0).sample(list(model.graph.node), len(model.graph.node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(model)
    onnx.save(model, folder / "model.onnx")
    return folder


def typed_fields(folder):
    """Weights in float_data, not raw_data."""
    model = onnx.load(LLAMA)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, numpy_helper.to_array(tensor)))
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("make", [snapshot, one_file_each, other_scripts, unsorted, typed_fields])
def test_files_as_people_have_them(make, tmp_path):
    (tmp_path / "in").mkdir()
    report = gqa_fuser.fuse(make(tmp_path / "in"), tmp_path / "out ü").report
    shutil.rmtree(tmp_path / "in")
    assert (tmp_path / "out ü/config.json").is_file() == (make is snapshot)
    found = verdicts("optimum-llama", report.output)
    assert set(found) - having("ok", found) == {"batch-chunked"}


def test_operators_that_only_onnxruntime_knows():
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(fixture("genai08-llama-mha-fp32-cuda"))
    assert gqa_fuser.fuse(fixture("genai08-llama-mha-fp32-cuda")).report.ok


def test_a_read_only_folder(tmp_path):
    folder = shutil.copytree(fixture("genai-llama").parent, tmp_path / "in")
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    # Modes do not bind root, so the command runs without the capability that lifts them.
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    words = [*drop, sys.executable, "-m", "gqa_fuser", "fuse", folder, "-o"]
    inside, outside = (
        subprocess.run([*words, out], capture_output=True, text=True) for out in (folder / "out", tmp_path / "out")
    )
    assert (inside.returncode, outside.returncode) == (1, 0) and "Permission denied" in inside.stderr
    assert all(path.stat().st_mode & 0o200 for path in (tmp_path / "out").iterdir())


def holding(content):
    return lambda path: path.write_bytes(content)


def edited(change):
    def write(path):
        change(model := onnx.load(LLAMA))
        path.write_bytes(model.SerializeToString())

    return write


def with_data(change):
    return lambda path: change(save_external(onnx.load(LLAMA), path, "weights").with_name("weights"))


def pointing_at(location):
    def write(path):
        model = onnx.load(save_external(onnx.load(LLAMA), path, "weights"), load_external_data=False)
        outside = path.with_name("weights").rename(path.parent.parent / "weights")
        path.with_name("link").symlink_to(outside)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location.format(outside) if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())

    return write


def in_ort_format(path):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(path.with_suffix(".ort"))
    ort.InferenceSession(LLAMA, options)
    path.with_suffix(".ort").rename(path)


def rewired(source):
    def change(model):
        next(node for node in model.graph.node if node.op_type == "Softmax").input[0] = source

    return edited(change)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
HEADER = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
BAD = {
    "missing": (lambda path: None, "does not exist. Give"),
    "empty": (holding(b""), "is empty. Export"),
    "truncated": (holding(LLAMA.read_bytes()[:100_000]), "truncated"),
    "zeros at the end": (holding(LLAMA.read_bytes()[:100] + bytes(100_000)), "truncated"),
    "text": (holding(b"hello, world\n" * 9), "not an ONNX model"),
    "web page": (holding(b"<!DOCTYPE html><html>"), "Download the raw file"),
    "lfs pointer": (holding(POINTER), "git lfs pull"),
    "safetensors": (
        holding(len(HEADER).to_bytes(8, "little") + HEADER + bytes(4)),
        "safetensors checkpoint.*optimum-cli",
    ),
    "gguf": (holding(b"GGUF\x03" + bytes(40)), "GGUF file"),
    "ort": (in_ort_format, r"\.ort format"),
    "no data": (with_data(lambda data: data.unlink()), "weights is missing. Put it in"),
    "short data": (with_data(lambda data: os.truncate(data, 5000)), "too short"),
    "lfs data": (with_data(holding(POINTER)), "git lfs pull"),
    "data above": (pointing_at("../weights"), "leaves the model's folder"),
    "absolute data": (pointing_at("{}"), "leaves the model's folder"),
    "linked data": (pointing_at("link"), "leaves the model's folder"),
    "cycle": (rewired("logits"), "cycle"),
    "dangling": (rewired("nowhere"), "nowhere"),
    "short tensor": (edited(lambda model: model.graph.initializer[0].dims.append(2)), "does not match its shape"),
    "new opset": (edited(lambda model: setattr(model.opset_import[0], "version", 99)), "opset 99.*Upgrade onnxruntime"),
    "new ir": (edited(lambda model: setattr(model, "ir_version", 99)), "IR version 99.*Upgrade onnxruntime"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input(case, tmp_path):
    (write, message), path = BAD[case], tmp_path / "in/model.onnx"
    path.parent.mkdir()
    write(path)
    for call in (gqa_fuser.fuse, gqa_fuser.dims):
        with pytest.raises(InputError, match=message):
            call(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_whose_external_data_is_not_loaded():
    with pytest.raises(InputError, match="Give the model's path"):
        gqa_fuser.fuse(onnx.load(fixture("genai-llama"), load_external_data=False))


def test_names_are_printed_as_text(tmp_path):
    model = onnx.load(fixture("optimum-llama-head12"))
    next(node for node in model.graph.node if node.op_type == "Softmax").name = "[bold]\x1b[2J\u202e\n[/x]"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "\x1b]0;title\x07"
    onnx.save(model, path := tmp_path / "model.onnx")
    model.graph.node[-1].input[0] = "\x1b[31m"
    onnx.save(model, broken := tmp_path / "\x1b[5m.onnx")
    texts = [command("inspect", path).stdout, command("dims", path).stdout, command("inspect", broken).stderr]
    assert r"[bold]\x1b[2J\u202e\n[/x]" in texts[0]
    assert all("\\x1b" in text and text.replace("\n", "").isprintable() for text in texts)


def capped(*arguments):
    """Run the command with 2 GiB of memory, and a minute of processor time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    return command(*arguments, preexec_fn=cap, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})


def many_nodes(model):
    node = helper.make_node("Identity", ["a"], ["b"])
    return onnx.ModelProto(graph=onnx.GraphProto(node=[node] * 1000)).SerializeToString() * (limits.MAX_NODES // 1000)


def deep_branches(model):
    body = helper.make_graph([], "leaf", [], [helper.make_tensor_value_info("input_ids", TensorProto.INT64, None)])
    for _ in range(limits.MAX_DEPTH + 1):
        body = onnx.GraphProto(node=[helper.make_node("If", ["c"], ["d"], then_branch=body)])
    model.graph.node.extend(body.node)


def doubling_functions(model):
    """Twelve small functions that stand for 16 million nodes."""
    for level in range(12):
        kind, domain = (f"F{level - 1}", "local") if level else ("Relu", "")
        nodes = [helper.make_node(kind, [f"x{i}"], [f"x{i + 1}"], domain=domain) for i in range(4)]
        model.functions.append(helper.make_function("local", f"F{level}", ["x0"], ["x4"], nodes, model.opset_import))
    model.graph.node.append(helper.make_node("F11", ["logits"], ["unused"], domain="local"))


@pytest.mark.parametrize(
    ("grow", "message"),
    [(many_nodes, "1,000,000 nodes"), (deep_branches, "16 deep"), (doubling_functions, "1,000,000 nodes")],
)
def test_a_model_past_a_limit_is_refused_in_little_memory(grow, message, tmp_path):
    more = grow(model := build()) or b""
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString() + more)
    done = capped("fuse", tmp_path, "-o", tmp_path / "out")
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_huge_tensor_is_never_built(tmp_path):
    """The mask is multiplied by the largest of 40 GB of ones."""
    model = build()
    hidden = next(node for node in model.graph.node if node.op_type == "Where")
    model.graph.initializer.append(numpy_helper.from_array(np.array([100_000, 100_000]), "huge"))
    one = numpy_helper.from_array(np.ones(1, np.float32))
    model.graph.node.extend(
        [
            helper.make_node("ConstantOfShape", ["huge"], ["ones"], value=one),
            helper.make_node("ReduceMax", ["ones"], ["one"], keepdims=0),
            helper.make_node("Mul", ["one", "bias"], [hidden.output[0]]),
        ]
    )
    hidden.output[0] = "bias"
    onnx.save(model, tmp_path / "model.onnx")
    done = capped("fuse", tmp_path, "-o", tmp_path / "out")
    assert done.returncode == 3 and "[probe_failed]" in done.stdout and not (tmp_path / "out").exists()
