"""Fused models on the native WebGPU kernel, through its Python plugin."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ROOT, command, fixture, genai_speech, require, require_modules, run
from support.compare import SCENARIOS, outcome, outcomes
from support.consumers import genai_tokens, plain_tokens
from support.decoder import Decoder, open_session, script, webgpu_device
from support.edits import with_large_activations, with_two_ands
from support.genai import NO_END, PROMPTS, copy_of, edited, packaged
from support.recent import verdicts

import gqa_fuser
from gqa_fuser import Options

pytestmark = pytest.mark.xdist_group("webgpu")


@pytest.fixture(autouse=True)
def _adapter():
    require_modules("onnxruntime_ep_webgpu")
    try:
        webgpu_device()
    except StopIteration:
        require(False, "a WebGPU adapter")


def fused(name, folder, **options):
    report = gqa_fuser.fuse(fixture(name), folder / "fused.onnx", Options(target="webgpu", **options)).report
    assert report.ok
    return report, open_session(report.output, webgpu=True, profile=folder / "profile")


def providers_of(session, op="GroupQueryAttention"):
    events = json.loads(Path(session.end_profiling()).read_text())
    return {e["args"]["provider"] for e in events if e.get("args", {}).get("op_name") == op}


@pytest.mark.parametrize(
    "name",
    ["optimum-llama", "optimum-mistral", "optimum-gptj", "optimum-gpt_oss", "optimum-bloom", "optimum-llama-q4"],
)
def test_the_default_form_agrees_with_the_original_on_cpu(name, tmp_path):
    _, session = fused(name, tmp_path)
    names = list(SCENARIOS) if name == "optimum-llama" else ["single", "right-padded", "left-padded"]
    found = outcomes(fixture(name), session, names)
    assert found == {each: "batch_chunk" if each == "batch-chunked" else "ok" for each in names}
    assert providers_of(session) == {"WebGpuExecutionProvider"}


def test_float16(tmp_path):
    _, session = fused("optimum-llama-fp16", tmp_path)
    assert outcome(fixture("optimum-llama-fp16"), session, SCENARIOS["left-padded"], tolerance=3e-2) == "ok"
    assert providers_of(session) == {"WebGpuExecutionProvider"}


def test_the_lean_pass_saves_launches(tmp_path):
    counts = []
    for lean in (False, True):
        _, session = fused(
            "optimum-llama", tmp_path / str(lean), padding="right", shared_buffer=True, lean=lean, verify=False
        )
        Decoder(session).play(script(np.ones((1, 3), int), []))
        events = json.loads(Path(session.end_profiling()).read_text())
        counts.append(sum(event.get("args", {}).get("provider") == "WebGpuExecutionProvider" for event in events))
    assert 0 < counts[1] < 0.6 * counts[0]


def test_a_half_precision_norm_takes_large_values(tmp_path):
    original = with_large_activations(fixture("optimum-llama-fp16"), tmp_path)
    gqa_fuser.fuse(original, path := tmp_path / "fused.onnx", Options(target="webgpu", verify=False))
    session = open_session(path, webgpu=True, profile=tmp_path / "profile")
    assert outcome(original, session, SCENARIOS["single"], tolerance=3e-2) == "ok"
    assert providers_of(session, "SkipSimplifiedLayerNormalization") == {"WebGpuExecutionProvider"}


ANDS = """
import sys, numpy
from support.decoder import Decoder, open_session, script
step = script(numpy.array([[1] * 8, [0] * 3 + [1] * 5]), [])[0]
results = []
for webgpu in (False, True):
    model = Decoder(open_session(sys.argv[1], webgpu))
    model.reset(2)
    results.append(model.session.run(["by_queries", "by_keys"], model.feeds(step)))
print(numpy.array_equal(*results))
"""


def test_an_and_that_broadcasts_is_wrong_there_until_it_is_a_product(tmp_path):
    """Each in a process of its own, since such a node spoils later sessions."""
    onnx.save(with_two_ands(onnx.load(fixture("optimum-llama"))), export := tmp_path / "export.onnx")
    gqa_fuser.fuse(export, output := tmp_path / "fused.onnx", Options(target="webgpu"))
    agree = [run(sys.executable, "-c", ANDS, path, cwd=ROOT / "tests").split()[-1] for path in (export, output)]
    assert agree == ["False", "True"]
    assert gqa_fuser.inspect(output).ok


def test_skipping_the_padding(tmp_path):
    _, session = fused("optimum-llama", tmp_path, skip_padding=True, verify=False)
    assert outcome(fixture("optimum-llama"), session, SCENARIOS["left-padded"]) == "ok"


@pytest.mark.parametrize("do_rotary", [False, True])
def test_the_guards_raise_there(do_rotary, tmp_path):
    _, session = fused("optimum-llama", tmp_path, padding="right", do_rotary=do_rotary, max_positions=14)
    names = ["single", "right-padded", "left-padded", "gap-in-prompt", "restarted-positions", "chunked"]
    assert list(outcomes(fixture("optimum-llama"), session, names).values()) == [
        *("ok", "ok", "right_padding", "right_padding"),
        "positions" if do_rotary else "ok",
        "max_positions",
    ]
    assert providers_of(session) == {"WebGpuExecutionProvider"}


def test_qk_norm_inside_the_node_and_out_again(tmp_path):
    original = fixture("optimum-qwen3")
    report, session = fused("optimum-qwen3", tmp_path, padding="right", ort_version="1.32")
    assert all(layer.form.qk_norm for layer in report.layers)
    assert set(outcomes(original, session, ["single", "right-padded"]).values()) == {"ok"}
    assert {hazard.feature for hazard in gqa_fuser.inspect(report.output).hazards} == {"qk_norm"}
    gqa_fuser.fuse(report.output, back := tmp_path / "cpu.onnx")
    assert set(outcomes(original, open_session(back), ["single", "left-padded"]).values()) == {"ok"}


def test_the_kernel_ignores_softcap_as_the_table_says(tmp_path):
    gqa_fuser.fuse(fixture("dynamo-gemma2"), path := tmp_path / "for-cpu.onnx")
    assert outcome(fixture("dynamo-gemma2"), open_session(path, webgpu=True), SCENARIOS["single"]) == "WRONG"
    assert gqa_fuser.inspect(path, Options(target="webgpu")).hazards[0].feature == "softcap"


def test_verify_runs_on_the_provider(tmp_path):
    gqa_fuser.fuse(fixture("optimum-llama"), path := tmp_path / "fused.onnx", Options(target="webgpu"))
    done = command("verify", fixture("optimum-llama"), path, "--provider", "webgpu")
    assert done.returncode == 0 and "agree on WebGpuExecutionProvider" in done.stdout, done.stdout


def test_verify_runs_a_folder_that_is_given_twice_on_the_provider(tmp_path):
    gqa_fuser.fuse(fixture("dynamo-gemma2"), tmp_path / "a.onnx")  # for the CPU, with a softcap
    gqa_fuser.fuse(fixture("optimum-llama"), tmp_path / "b.onnx")
    assert gqa_fuser.verify(tmp_path, tmp_path).ok
    graphs = gqa_fuser.verify(tmp_path, tmp_path, provider="webgpu").graphs
    assert [(graph.status, graph.ok) for graph in graphs] == [("compared", False), ("compared", True)]


@pytest.mark.parametrize("name", ["dynamo-gemma4-trimmed", "dynamo-llama-static", "dynamo-deepseek_v3"])
def test_shared_trimmed_static_and_latent_caches(name, tmp_path):
    report, session = fused(f"recent/{name}", tmp_path)
    assert [layer.form.borrowed for layer in report.layers[2:]] in ([], [True, True])
    assert verdicts(name, session, ["gap-in-prompt"]) == {"gap-in-prompt": "ok"}
    assert providers_of(session) == {"WebGpuExecutionProvider"}


def test_longrope_with_rotary_inside_the_node(tmp_path):
    report, session = fused("dynamo-phi3-longrope", tmp_path, do_rotary=True)
    assert report.layers[0].form.do_rotary
    steps = script(np.ones((1, 12), np.int64), [12, 12, 1])  # past the switch at 32
    assert outcome(fixture("dynamo-phi3-longrope"), session, steps) == "ok"


FAMILIES = ["optimum-llama", "optimum-qwen3", "optimum-phi", "optimum-glm"]


@pytest.fixture(scope="module")
def _genai_has_the_plugin():
    require_modules("onnxruntime_genai", "onnxruntime_ep_webgpu")
    import onnxruntime_ep_webgpu
    import onnxruntime_genai

    onnxruntime_genai.register_execution_provider_library("genai-webgpu", onnxruntime_ep_webgpu.get_library_path())


@pytest.mark.usefixtures("_genai_has_the_plugin")
@pytest.mark.parametrize(("precision", "most"), [(None, 1e-4), ("fp16", 0.1), ("int4", 0.4)])
def test_genai_gives_whispers_logits(precision, most, tmp_path):
    """In float16 the plugin is about 5% off on this decoder, with the layout or without. The CPU is 0.1% off."""
    _, config = packaged(genai_speech.EXPORT, tmp_path, target="webgpu", precision=precision)
    assert "webgpu" in config["model"]["encoder"]["session_options"]["provider_options"][0]
    assert genai_speech.error_in_genai(tmp_path) < most


@pytest.mark.usefixtures("_genai_has_the_plugin")
@pytest.mark.parametrize("name", FAMILIES)
def test_genai_gives_the_exports_tokens_under_graph_capture(name, tmp_path):
    options = {"graph_capture": True, "last_token_logits": name != "optimum-llama", "eos_token_id": NO_END}
    _, config = packaged(fixture(name), tmp_path, target="webgpu", **options)
    assert config["model"]["decoder"]["session_options"]["provider_options"] == [
        {"webgpu": {"enableGraphCapture": "1"}}
    ]
    assert genai_tokens(tmp_path, PROMPTS[:1], 8) == [plain_tokens(fixture(name), PROMPTS[0], 8)]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("padding", ["any", "right"])
def test_no_form_reads_back_from_the_device(name, padding, tmp_path):
    options = Options(target="webgpu", padding=padding, last_token_logits=True, verify=False)
    path = gqa_fuser.fuse(fixture(name), tmp_path / "fused.onnx", options).report.output
    placement = gqa_fuser.inspect(path, provider="webgpu").placement
    assert placement.copies_to_host == 0 and placement.nodes["WebGpuExecutionProvider"]["GroupQueryAttention"] == 2


def test_inspect_shows_the_copies_of_a_model_that_has_them():
    done = command("inspect", fixture("optimum-llama"), "--provider", "webgpu")
    assert "CPUExecutionProvider ran" in done.stdout and "Copies" in done.stdout and " 0 to the host" not in done.stdout


def test_compact_padding(tmp_path):
    report, session = fused("optimum-llama", tmp_path, padding="compact", ort_version="1.32")
    assert set(outcomes(fixture("optimum-llama"), session, ["left-padded", "gap-in-prompt"]).values()) == {"ok"}
    assert gqa_fuser.inspect(report.output, provider="webgpu").placement.copies_to_host == 0


def test_the_gpu_benchmark_runs(tmp_path):
    require_modules("onnxruntime_genai")
    providers = {"model.decoder.session_options.provider_options": [{"webgpu": {}}]}
    builder = edited(copy_of("genai-llama", tmp_path / "builder"), providers)
    arguments = ["--prompt", 12, "--tokens", 2, "--export", fixture("optimum-llama").parent, "--builder", builder]
    features = ["--feature", "operator", "--feature", "softcap", "--part", "kernels", "--part", "speed"]
    printed = run(sys.executable, ROOT / "benchmarks/gpu.py", "--provider", "webgpu", *arguments, *features)
    assert 'operator=_run("right")' in printed and 'softcap=_run("ignored")' in printed and "TABLE" not in printed
    assert "| fused, captured |" in printed


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_quantized_weights_and_a_tied_embedding(precision, tmp_path):
    report, session = fused("optimum1x-gpt_bigcode", tmp_path, precision=precision)
    assert outcome(report.output, session, SCENARIOS["left-padded"], tolerance=5e-2) == "ok"
    placement = gqa_fuser.inspect(report.output, provider="webgpu").placement
    assert {"MatMulNBits", "GatherBlockQuantized"} <= set(placement.nodes["WebGpuExecutionProvider"])


@pytest.mark.usefixtures("_genai_has_the_plugin")
def test_a_converted_model_can_be_captured(tmp_path):
    report, _ = packaged(
        fixture("optimum-qwen3"), tmp_path, target="webgpu", precision="int8", graph_capture=True, eos_token_id=NO_END
    )
    assert genai_tokens(tmp_path, PROMPTS[:1], 4) == [plain_tokens(report.output, PROMPTS[0], 4)]
