"""The forms for genai's masks and for graph capture, as far as the CPU can show them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import fixture, op_counts
from support.caches import Custom
from support.compare import SCENARIOS, outcome
from support.consumers import plain_tokens
from support.decoder import Decoder, open_session, script
from support.genai import NO_END, PROMPTS, packaged, served
from support.synthetic import HIDDEN, Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError

CAPTURE = Options(target="webgpu", graph_capture=True, ort_version="1.32")
SLOTS = 20


def last_logits(path, steps, fixed):
    """With `fixed`, every mask is as wide as the buffer."""
    decoder = Decoder(open_session(path), 16)
    decoder.reset(len(steps[0].tokens), SLOTS * fixed)
    rows = []
    for step in steps:
        spare = (SLOTS - step.mask.shape[1]) * fixed
        logits = decoder.run(replace(step, mask=np.pad(step.mask, [(0, 0), (0, spare)])))
        last = step.mask[:, -step.tokens.shape[1] :].sum(axis=1) - 1
        rows.append(logits[np.arange(len(last)), np.minimum(last, logits.shape[1] - 1)])
    return np.array(rows)


@pytest.mark.parametrize("name", ["optimum-llama", "optimum-gptj", "optimum-phi", "optimum116-gpt_neox"])
@pytest.mark.parametrize("capture", [False, True])
def test_a_mask_of_fixed_width(name, capture, tmp_path):
    options = {"target": "webgpu", "graph_capture": capture, "last_token_logits": True, "eos_token_id": NO_END}
    report, _ = packaged(fixture(name), tmp_path, **options)
    assert ("Shape" in op_counts(onnx.load(report.output))) != capture
    steps = script(np.ones((1, 7), np.int64), [1, 3, 1])
    assert np.allclose(last_logits(report.output, steps, True), last_logits(fixture(name), steps, False), atol=1e-3)


@pytest.mark.parametrize("name", ["optimum-llama", "optimum-mistral", "optimum-phi"])
def test_the_engine_gives_each_request_its_own_tokens(name, tmp_path):
    packaged(fixture(name), tmp_path, eos_token_id=NO_END)
    assert served(tmp_path, PROMPTS, 12) == [plain_tokens(fixture(name), prompt, 12) for prompt in PROMPTS]


def test_a_genai_folder_still_raises_on_other_padding(tmp_path):
    report, _ = packaged(fixture("optimum-llama"), tmp_path, eos_token_id=NO_END)
    found = {
        name: outcome(fixture("optimum-llama"), open_session(report.output), steps) for name, steps in SCENARIOS.items()
    }
    assert {name for name, each in found.items() if each == "right_padding"} == {"left-padded", "gap-in-prompt"}
    del found["restarted-positions"]  # genai has no way to ask for those
    assert "WRONG" not in found.values()
    assert {each.code for each in report.restrictions if not each.enforced} >= {"counted_mask", "positions"}


def test_what_a_captured_graph_cannot_check_is_listed():
    report = gqa_fuser.fuse(fixture("optimum-llama"), options=CAPTURE).report
    unchecked = {each.code for each in report.restrictions if not each.enforced}
    assert unchecked >= {"binary_mask", "right_padding", "positions", "max_positions", "graph_capture"}


class Flattened(Custom):
    """Between the layers, the tokens of all rows lie end to end."""

    def __init__(self, op):
        super().__init__()
        self.kind = op

    def after(self, x, layer):
        flat = self.op("Gemm", self.op("Reshape", x, [-1, HIDDEN]), self.matrix(HIDDEN, HIDDEN), transB=1)
        return self.op("Reshape", self.op(self.kind, flat), self.shape(self.batch, self.new, HIDDEN))


def test_sizes_that_the_export_computes_become_constants():
    result = gqa_fuser.fuse(Flattened("Tanh").model(), options=CAPTURE)
    assert "Shape" not in op_counts(result.model) and "whole model agrees" in result.report.verification


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: Flattened("Softmax").model(), {}, "needs a size that is computed at run time"),
        (lambda: fixture("optimum-bloom"), {}, "takes more from the mask"),
        (lambda: fixture("dynamo-phi3-longrope"), {}, "is control flow"),
        (lambda: build(Variant(layers=2, twist="tiled_heads")), {}, "reads|every layer"),
        (lambda: build(Variant(window=8)), {}, "ignores local_window_size under graph capture. With --max-positions 8"),
        (lambda: fixture("optimum-llama-slim-q4-fp16cast"), {}, "another type or layout"),
        (lambda: fixture("optimum-llama-q8"), {}, "quantizes its activations"),
        (lambda: fixture("interfaces/logits-to-keep"), {}, "takes a size from the values"),
        (build, {"padding": "compact"}, "Use --padding right"),
        (build, {"target": "cpu"}, "rejects graph capture"),
    ],
)
def test_what_cannot_be_captured_is_a_usage_error(model, options, message):
    with pytest.raises(UsageError, match=message):
        gqa_fuser.fuse(model(), options=replace(CAPTURE, **options))


def test_a_model_that_stays_within_its_window_needs_none():
    report = gqa_fuser.fuse(build(Variant(window=32)), options=replace(CAPTURE, max_positions=32)).report
    assert report.layers[0].form.local_window_size is None and report.max_positions == 32


def test_inspect_names_a_window_under_capture():
    model = gqa_fuser.fuse(build(Variant(window=8)), options=Options(target="webgpu", padding="right")).model
    assert not gqa_fuser.inspect(model, Options(target="webgpu")).hazards
    hazards = gqa_fuser.inspect(model, replace(CAPTURE, max_positions=8)).hazards
    assert [(each.feature, each.effect) for each in hazards] == [("captured_window", "ignored")]


def test_a_captured_model_stays_so_unless_it_is_retargeted_or_unfused():
    model = gqa_fuser.fuse(fixture("optimum-llama"), options=replace(CAPTURE, last_token_logits=True)).model
    again = gqa_fuser.fuse(model, options=Options(target="webgpu"))
    assert {layer.status for layer in again.report.layers} == {"kept"} and "Shape" not in op_counts(again.model)
    other = gqa_fuser.fuse(model).report
    assert other.ok and not any(layer.form.graph_capture or layer.form.counted for layer in other.layers)
    standard = gqa_fuser.unfuse(model).report
    assert standard.ok and standard.verified


def test_under_capture_positions_cannot_count_padding():
    report = gqa_fuser.fuse(build(Variant(position_ids=False)), options=replace(CAPTURE, do_rotary=False)).report
    assert {each.code: each.enforced for each in report.restrictions}["positions"] is False
