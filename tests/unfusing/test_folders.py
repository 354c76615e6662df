"""The command, and the folders that it writes."""

import json
import shutil

import onnx
import pytest
from support import command, fixture, gqa_nodes
from support.consumers import genai_tokens
from support.genai import copy_of, edited, served
from support.standard import assert_standard, builder_model

import gqa_fuser
from gqa_fuser import InputError, Options, OutputError, UsageError

BUILT = fixture("genai-llama").parent
PROMPTS = [[5, 17, 33, 9, 80, 41, 12, 50, 61, 8], [23, 7]]


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def genai_config(folder):
    return json.loads((folder / "genai_config.json").read_text())


@pytest.fixture
def published(tmp_path):
    """A builder's folder, with a second precision and a graph that is standard."""
    folder = shutil.copytree(BUILT, tmp_path / "in")
    (folder / "more").mkdir()
    onnx.save(builder_model("genai-llama-int4"), folder / "more/model_q4.onnx")
    shutil.copy(fixture("optimum-bert"), folder / "more/encoder.onnx")
    (folder / "notes.txt").write_text("kept")
    return folder


def test_every_graph_of_a_folder_is_unfused_or_copied(published, tmp_path):
    report = gqa_fuser.unfuse(published, out := tmp_path / "out").report
    assert {graph.name: (graph.status, graph.ok) for graph in report.graphs} == {
        "model.onnx": ("rewritten", True),
        "more/encoder.onnx": ("copied", True),
        "more/model_q4.onnx": ("rewritten", True),
    }
    assert report.replaced["com.microsoft.GroupQueryAttention"] == 4 and report.verified and report.ok
    assert report.replaced["com.microsoft.MatMulNBits"] == 11 and report.folder == str(out)
    before, after = files(published), files(out)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in ("notes.txt", "config.json", "more/encoder.onnx"))
    assert_standard(onnx.load(out / "model.onnx"))
    assert genai_config(out)["search"]["past_present_share_buffer"] is False


def test_only_chooses_graphs(published, tmp_path):
    done = command("unfuse", published, "-o", out := tmp_path / "out", "--only", "*_q4.onnx")
    assert done.returncode == 0 and "Only standard operators remain" in done.stdout
    assert "copied, since --only leaves it out" in done.stdout and done.stdout.endswith(f"Wrote {out}\n")
    before = files(published)
    assert [name for name, content in files(out).items() if content != before[name]] == ["more/model_q4.onnx"]


def test_a_folder_appears_whole_or_not_at_all(published, tmp_path):
    (published / "more/torn.onnx").write_bytes(b"no model")
    with pytest.raises(InputError, match=r"more/torn\.onnx"):
        gqa_fuser.unfuse(published, tmp_path / "out", verify=False)
    assert list(tmp_path.iterdir()) == [published]


def test_graphs_that_share_a_cache_are_unfused_together(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, file in (("optimum-llama-nopast", "prompt.onnx"), ("optimum-llama", "step.onnx")):
        gqa_fuser.fuse(fixture(name), folder / file, Options(padding="right", shared_buffer=True, verify=False))
    prompt = onnx.load(folder / "prompt.onnx")
    for layer, node in enumerate(gqa_nodes(prompt)):
        node.output[1:] = [f"present.{layer}.key", f"present.{layer}.value"]
        prompt.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in node.output[1:])
    onnx.save(prompt, folder / "prompt.onnx")
    with pytest.raises(UsageError, match=r"step\.onnx shares its cache with prompt\.onnx"):
        gqa_fuser.unfuse(folder, tmp_path / "out", only=["step.onnx"], verify=False)
    assert not (tmp_path / "out").exists()
    assert gqa_fuser.unfuse(folder, tmp_path / "out").report.ok


@pytest.mark.parametrize(("name", "opset"), [("genai-llama", None), ("genai-gemma2", 23)])
def test_genai_generates_the_same_tokens(name, opset, tmp_path):
    gqa_fuser.unfuse(fixture(name).parent, out := tmp_path / "out", opset=opset, verify=False)
    assert genai_tokens(out, PROMPTS, 12) == genai_tokens(fixture(name).parent, PROMPTS, 12)


def test_graph_capture_is_turned_off(tmp_path):
    folder = shutil.copytree(BUILT, tmp_path / "in")
    config = genai_config(folder)
    providers = [{"cuda": {"enable_cuda_graph": "1", "device_id": "1"}}, {"dml": {}}]
    config["model"]["decoder"]["session_options"]["provider_options"] = providers
    (folder / "genai_config.json").write_text(json.dumps(config))
    gqa_fuser.unfuse(folder, tmp_path / "out", verify=False)
    assert genai_config(tmp_path / "out")["model"]["decoder"]["session_options"]["provider_options"] == [
        {"cuda": {"enable_cuda_graph": "0", "device_id": "1"}},
        {"dml": {"enable_graph_capture": "0"}},
    ]


def test_the_command_reports_json_and_keeps_an_existing_output(tmp_path):
    done = command("unfuse", BUILT, "-o", out := tmp_path / "m.onnx", "--opset", 23, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["command"], report["ok"], report["opset"]) == (0, "unfuse", True, 23)
    assert report["output"] == str(out) and [graph["status"] for graph in report["graphs"]] == ["rewritten"]
    with pytest.raises((UsageError, OutputError), match="--force"):
        gqa_fuser.unfuse(BUILT, out)
    assert gqa_fuser.unfuse(BUILT, out, force=True, verify=False).report.opset == 22


def test_a_standard_model_is_not_written(tmp_path):
    done = command("unfuse", fixture("torchscript-llama-functions"), "-o", tmp_path / "out")
    assert (done.returncode, done.stdout) == (3, "There are only standard operators already.\nNothing was written.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", [{"model": 3}, {"output": 3}, {"verify": "no"}, {"only": "*"}, {"progress": 1}])
def test_an_argument_of_the_wrong_type_is_named(wrong):
    with pytest.raises(UsageError, match=f"^{next(iter(wrong))} must be"):
        gqa_fuser.unfuse(**{"model": BUILT} | wrong)


def test_the_engine_serves_an_unfused_folder(tmp_path):
    folder = copy_of("genai-llama", tmp_path / "in")
    edited(folder, {"model.decoder.session_options.log_id": "modèle"})
    gqa_fuser.unfuse(folder, tmp_path / "out")
    assert genai_tokens(tmp_path / "out", PROMPTS, 3) == genai_tokens(BUILT, PROMPTS, 3)
    assert served(tmp_path / "out", PROMPTS, 6) == served(BUILT, PROMPTS, 6) is not None


def test_where_the_export_hid_such_tokens_the_engine_raises(tmp_path):
    gqa_fuser.fuse(fixture("optimum-llama"), folder := tmp_path / "in", Options(layout="genai", verify=False))
    gqa_fuser.unfuse(folder, tmp_path / "out")
    assert served(tmp_path / "out", PROMPTS, 6) is None
    edited(folder, {"engine": {"static_batching": {"max_batch_size": 4}}})
    with pytest.raises(UsageError, match="sets that Engine up"):
        gqa_fuser.unfuse(folder, tmp_path / "refused")
