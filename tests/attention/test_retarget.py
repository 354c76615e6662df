"""A model that already has GroupQueryAttention is lifted like any other."""

import numpy as np
import onnx
import pytest
from support import attributes, command, fixture, gqa_nodes, having, op_counts, verdicts
from support.decoder import Decoder, open_session, script

import gqa_fuser
from gqa_fuser import Options

FORMS = [Options(), Options(padding="right"), Options(target="portable")]


@pytest.mark.parametrize(("name", "product"), [("genai-llama", "MatMul"), ("genai-llama-int4", "MatMulNBits")])
def test_a_builder_model_is_unpacked_and_packed_again(name, product, tmp_path):
    count = op_counts(onnx.load(fixture(name)))[product]
    apart = gqa_fuser.fuse(fixture(name), first := tmp_path / "apart.onnx", Options(target="portable")).model
    assert (op_counts(apart)[product], op_counts(apart)["RotaryEmbedding"]) == (count + 4, 4)
    assert all(len(node.input) == 7 and "do_rotary" not in attributes(node) for node in gqa_nodes(apart))
    packed = gqa_fuser.fuse(first, second := tmp_path / "packed.onnx", Options(padding="right")).model
    assert (op_counts(packed)[product], op_counts(packed)["RotaryEmbedding"]) == (count, 0)
    for path in (first, second):
        found = verdicts(name, path)
        assert {"single", "chunked", "right-padded"} <= having("ok", found)
        # There it is the builder's model that is wrong, as the next test shows.
        assert having("WRONG", found) == ({"left-padded", "gap-in-prompt"} if path == first else set())


@pytest.mark.parametrize("padding", ["any", "compact"])
def test_a_builder_model_is_repaired_for_left_padding(padding, tmp_path):
    gqa_fuser.fuse(fixture("genai-llama"), repaired := tmp_path / "any.onnx", Options(padding=padding))
    steps = script(np.array([[1] * 9, [0] * 4 + [1] * 5]), [1, 1])

    def last_logits(path, steps):
        return [logits[-1, -1] for logits in Decoder(open_session(path), 16).play(steps)]

    cuts = [slice(4, None), slice(None), slice(None)]
    row = [type(s)(s.tokens[1:, cut], s.mask[1:, 4:], s.positions[1:, cut]) for s, cut in zip(steps, cuts, strict=True)]
    alone = last_logits(fixture("genai-llama"), row)
    np.testing.assert_allclose(last_logits(repaired, steps), alone, atol=1e-4)
    assert not np.allclose(last_logits(fixture("genai-llama"), steps), alone, atol=1e-2)


@pytest.mark.parametrize("name", ["optimum-mistral", "optimum-gptj", "optimum116-llama-merged", "optimum-bloom"])
@pytest.mark.parametrize("options", FORMS[:2], ids=["any", "right"])
def test_fusing_twice_changes_nothing(name, options, tmp_path):
    first = gqa_fuser.fuse(fixture(name), tmp_path / "once", options).report
    second = gqa_fuser.fuse(tmp_path / "once", tmp_path / "twice", options).report
    assert {layer.status for layer in second.layers} == {"kept"} and second.restrictions == first.restrictions
    assert (tmp_path / "twice/model.onnx").read_bytes() == (tmp_path / "once/model.onnx").read_bytes()


@pytest.mark.parametrize("name", ["optimum-mistral", "optimum-phi", "optimum-gpt_oss", "optimum116-llama-merged"])
def test_our_own_forms_turn_into_each_other(name, tmp_path):
    model, forms = fixture(name), [FORMS[0], Options(padding="right", ort_version="1.23"), FORMS[1]]
    forms += [Options(padding="right", do_rotary=False), FORMS[0]]
    for number, options in enumerate(forms):
        before, model = model, tmp_path / f"{number}.onnx"
        assert gqa_fuser.fuse(before, model, options).report.ok
    assert gqa_fuser.verify(before, model).ok
    found = verdicts(name, model)
    assert {"single", "long", "left-padded", "shared-buffer"} <= having("ok", found) and not having("WRONG", found)


@pytest.mark.parametrize(
    ("name", "options", "found"),
    [
        ("genai-llama", {}, set()),
        ("genai-gemma2", {"target": "webgpu"}, {("softcap", "ignored")}),
        (
            "genai-gemma2",
            {"target": "webgpu-jsep"},
            {("softcap", "error"), ("window", "ignored"), ("do_rotary_padded", "wrong")},
        ),
        (
            "genai08-llama",
            {"target": "webgpu-jsep", "ort_version": "1.21"},
            {("do_rotary", "error"), ("do_rotary_padded", "wrong")},
        ),
        ("genai-gemma2", {"ort_version": "1.23"}, {("window", "wrong")}),
        ("genai-llama", {"target": "cuda"}, {("float32", "error")}),
    ],
)
def test_inspect_lists_what_the_target_gets_wrong(name, options, found):
    report = gqa_fuser.inspect(fixture(name), Options(**options))
    assert {(hazard.feature, hazard.effect) for hazard in report.hazards} == found
    assert report.ok == (not found)


def test_nothing_is_written_while_an_unsafe_node_would_remain(tmp_path):
    for arguments in (["inspect"], ["fuse", "-o", tmp_path / "out"]):
        done = command(*arguments, fixture("genai-gemma2"), "--target", "webgpu")
        assert done.returncode == 3 and "webgpu silently ignores softcap" in done.stdout
    assert not list(tmp_path.iterdir())
