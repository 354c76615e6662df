"""With a layout, all that its consumer can do is exact or raises."""

import itertools
import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import FIXTURES, fixture, gqa_nodes
from support.callers import Loop, assert_same
from support.consumers import genai_tokens, plain_tokens
from support.genai import NO_END, PROMPTS, config_of, copy_of, edited, generated, packaged, served
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError

SWITCH = 32  # of the LongRoPE fixture
PADDED = r"\[(padded_batch|positions|window_gap)\]"


@pytest.mark.parametrize("target", ["cpu", "webgpu"])
def test_transformers_js_gets_nothing_that_one_of_its_devices_gets_wrong(target, tmp_path):
    options = Options(layout="transformers.js", target=target, ort_version="1.32")
    capped = gqa_fuser.fuse(fixture("dynamo-gemma2").parent, tmp_path / "capped", options).report
    assert not capped.fused and "softcap" in capped.layers[0].refusal.found
    report = gqa_fuser.fuse(fixture("optimum-qwen3").parent, tmp_path / "normed", options).report
    assert report.ok and not any(layer.form.query_seqlens or layer.form.qk_norm for layer in report.layers)
    assert report.oldest_onnxruntime <= "1.30" and report.caller == "transformers.js"
    assert gqa_fuser.inspect(fixture("dynamo-gemma2")).ok


def test_so_does_a_folder_that_it_loads_already(tmp_path):
    (folder := tmp_path / "web/onnx").mkdir(parents=True)
    for name in ("model.onnx", "model_q4.onnx"):
        shutil.copy(fixture("dynamo-gemma2"), folder / name)
    (folder.parent / "config.json").write_text(json.dumps({"transformers.js_config": {}}))
    assert not gqa_fuser.fuse(folder.parent, tmp_path / "out", Options(verify=False)).report.fused
    assert gqa_fuser.fuse(folder.parent, tmp_path / "out", Options(target="cpu", verify=False)).report.ok


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ({"speculative": {"ngram_size": 2}}, {"last_token_logits": True}, "every token's logits"),
        ({"speculative": {"ngram_size": "2"}}, {"window_cache": True}, "cannot rewind"),
        ({"model.draft": {"filename": "model.onnx"}}, {"last_token_logits": True}, "every token's logits"),
        ({"search.chunk_size": 4}, {"target": "dml"}, "one token a step"),
    ],
)
def test_an_option_that_breaks_what_the_config_turns_on_is_a_usage_error(entries, options, message, tmp_path):
    source = "optimum-llama" if "target" in options else "optimum-mistral"
    packaged(fixture(source), folder := tmp_path / "in", eos_token_id=NO_END)
    packaged(folder, tmp_path / "without", layout=None, **options)
    with pytest.raises(UsageError, match=message):
        packaged(edited(folder, entries), tmp_path / "out", layout=None, **options)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: onnx.load(fixture("dynamo-llama-nomask")), {}),
        (lambda: build(Variant(position_ids=False)), {}),
        (lambda: build(Variant(position_ids=False)), {"padding": "any"}),
        (lambda: onnx.load(fixture("optimum-mistral")), {"padding": "any"}),
        (lambda: onnx.load(fixture("recent/dynamo-lfm2")), {}),
        (lambda: build(Variant(twist="alibi")), {}),  # by slots
    ],
)
def test_a_batch_raises_where_a_prompt_would_not_get_its_own_tokens(make, options, tmp_path):
    onnx.save(make(), source := tmp_path / "model.onnx")
    report, _ = packaged(source, out := tmp_path / "out", eos_token_id=(2,), pad_token_id=0, **options)
    assert all(each.enforced or each.code in report.kept_by_consumer for each in report.restrictions)
    prompts = [[5, 17, 33, 9, 8, 41], [23, 7, 11, 12, 4, 6]]
    assert genai_tokens(out, prompts, 5) == [genai_tokens(out, [prompt], 5)[0] for prompt in prompts]
    gqa_fuser.unfuse(out, unfused := tmp_path / "unfused")
    for folder in (out, unfused) if unfused.exists() else (out,):
        with pytest.raises(Exception, match=PADDED):
            genai_tokens(folder, [prompts[0], prompts[1][:2]], 5)


@pytest.mark.parametrize("options", [{"target": "trt-rtx"}, {"target": "cuda", "graph_capture": True}])
@pytest.mark.parametrize(("name", "batch"), [("optimum-mistral", 1), ("optimum-llama", 0)])
def test_without_guards_such_a_model_takes_one_prompt(name, batch, options, tmp_path):
    report, _ = packaged(fixture(name), tmp_path, eos_token_id=NO_END, precision="fp16", **options)
    assert all(each.enforced or each.code in report.kept_by_consumer for each in report.restrictions)
    tokens = next(each for each in onnx.load(report.output).graph.input if each.name == "input_ids")
    assert tokens.type.tensor_type.shape.dim[0].dim_value == batch
    assert tokens.type.tensor_type.elem_type == TensorProto.INT64


def test_longrope_raises_where_its_cached_keys_would_go_stale(tmp_path):
    name = "dynamo-phi3-longrope"
    report, _ = packaged(fixture(name), tmp_path, eos_token_id=NO_END)
    assert not [each for each in report.warnings if "LongRoPE" in each]
    short, long = list(range(3, 3 + SWITCH - 4)), list(range(3, 3 + SWITCH + 2))
    assert generated(tmp_path, short, 4) == plain_tokens(fixture(name), short, 4)
    assert generated(tmp_path, long, 4) == plain_tokens(fixture(name), long, 4)
    with pytest.raises(Exception, match=r"\[stale_keys\]"):
        generated(tmp_path, short, 8)
    assert served(tmp_path, [long, long[:-1]], 3) == [generated(tmp_path, each, 3) for each in (long, long[:-1])]
    assert served(tmp_path, [long, short], 1) is None


def test_an_unfused_folder_keeps_the_guards_against_what_genai_would_get_wrong(tmp_path):
    packaged(fixture("dynamo-phi3-longrope"), fused := tmp_path / "fused", eos_token_id=NO_END)
    report = gqa_fuser.unfuse(fused, out := tmp_path / "out").report
    assert report.ok and "stale_keys" in {each.code for each in report.restrictions}
    prompt = list(range(3, SWITCH))
    assert generated(out, prompt, 2) == generated(fused, prompt, 2)
    with pytest.raises(Exception, match=r"\[stale_keys\]"):
        generated(out, prompt, 8)


def test_a_folder_that_only_has_genais_config_serves_a_plain_session_too(tmp_path):
    """Its MultiHeadAttention hides a token whose entry is 0, and genai's Engine means a shorter request by it."""
    folder = copy_of("genai08-llama-mha-fp32-cuda", tmp_path / "in")
    source = folder / "model.onnx"
    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]])
    edited(folder, {"model.decoder.session_options.provider_options": []})
    report = gqa_fuser.fuse(folder, out := tmp_path / "out").report
    assert genai_tokens(out, PROMPTS, 4) == genai_tokens(folder, PROMPTS, 4)
    assert served(out, PROMPTS, 4) == [generated(folder, prompt, 4) for prompt in PROMPTS]
    with pytest.raises(Exception, match=r"\[cache_history\]"):
        Loop(report.output).step(mask, 1)
    # A beam search has caches that grow, so there they keep the input's layout.
    report = gqa_fuser.fuse(edited(folder, {"search.num_beams": 2}), tmp_path / "beams").report
    gap = [[1] * 5, [1, 1, 0, 1, 1]]
    assert_same(Loop(report.output).step(gap, 1), Loop(source).step(gap, 1))
    assert config_of(tmp_path / "beams")["search"]["num_beams"] == 2


def test_genai_pays_for_no_call_that_it_cannot_make(tmp_path):
    report, _ = packaged(FIXTURES / "optimum-llama", tmp_path, eos_token_id=NO_END)
    assert [node.output[1] for node in gqa_nodes(onnx.load(report.output))] == ["present.0.key", "present.1.key"]
    unenforced = {each.code for each in report.restrictions if not each.enforced}
    assert {"cache_history", "spare_slots", "mask_width", "positions"} <= unenforced <= set(report.kept_by_consumer)


def test_a_pad_token_in_a_prompt_is_a_token_in_the_engine_too(tmp_path):
    """The Engine gives it position 0 and a 1 in the mask. The kernel counts it, as the Generator does."""
    packaged(FIXTURES / "optimum-llama", tmp_path, eos_token_id=NO_END, pad_token_id=0)
    prompts = [[5, 17, 0, 9, 41], [23, 0, 7]]
    assert served(tmp_path, prompts, 4) == [plain_tokens(fixture("optimum-llama"), each, 4) for each in prompts]
    with pytest.raises(Exception, match=r"\[right_padding\]"):  # to the Generator, this row is all padding
        genai_tokens(tmp_path, [[5, 17], [0]], 4)


def test_genais_guard_stops_every_mask_whose_new_tokens_are_not_in_one_piece(tmp_path):
    report, _ = packaged(build(), tmp_path, eos_token_id=(2,))
    loop = Loop(report.output)
    for new, columns in itertools.product((1, 3, 5), itertools.product("01", repeat=5)):
        row = "".join(columns)
        is_misplaced = row[0] == "0" or "0" in row.rstrip("0")[-new:]
        try:
            loop.start(1, 8).step([list(map(int, row))], new)
            error = ""
        except Exception as raised:
            error = str(raised)
        assert ("[right_padding]" in error) == is_misplaced, (row, new)


@pytest.mark.parametrize(("do_rotary", "message"), [(True, "cos_cache"), (False, r"\[max_positions\]")])
def test_a_context_that_was_raised_in_the_config_fails_at_the_tables_end(do_rotary, message, tmp_path):
    packaged(FIXTURES / "optimum-llama", tmp_path, eos_token_id=NO_END, do_rotary=do_rotary, max_positions=256)
    edited(tmp_path, {"model.context_length": 512})
    with pytest.raises(Exception, match=message):
        generated(tmp_path, [5] * 255, 4)


def test_a_plain_session_keeps_the_guards_that_genai_does_not_need(tmp_path):
    folder = copy_of("genai08-llama-mha-fp32-cuda", tmp_path / "in")
    edited(folder, {"model.decoder.session_options.provider_options": []})
    enforced = {each.code for each in gqa_fuser.fuse(folder, tmp_path / "out").report.restrictions if each.enforced}
    assert {"mask_width", "positions", "max_positions"} <= enforced
