"""With no option but the target and the release, each call that the input served is exact or raises."""

import functools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import FIXTURES, fixture, gqa_nodes, synthetic
from support.callers import LEFT, Loop, assert_same
from support.edits import add_input, add_node, redirect
from support.fuzz import model as fuzzed
from support.fuzz.case import Case

import gqa_fuser
from gqa_fuser import Options, UsageError

COMPACTING = {
    "portable": ("optimum-llama", Options(target="portable")),
    "webgpu-jsep": ("optimum-llama", Options(target="webgpu-jsep")),
    "cuda": ("optimum-llama-fp16", Options(target="cuda")),
    "trt-rtx": ("optimum-llama-fp16", Options(target="trt-rtx")),
    "1.21": ("optimum-llama", Options(ort_version="1.21")),
    "skip-padding": ("optimum-llama", Options(skip_padding=True)),
    "merged": ("optimum116-llama-merged", Options(target="portable")),
}


@functools.cache
def compacting(form):
    name, options = COMPACTING[form]
    return gqa_fuser.fuse(fixture(name), options=options).model


def hidden(loop, original):
    return loop.step([[1, 1, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1, 1]], 1)


def trimmed(loop, original):
    loop.edit(lambda cache: cache[1:, :, 3:])
    return loop.step([[1] * 6], 1)


def cut_at_both_ends(loop, original):
    """Neither padding nor a spare slot is left, so no guard could tell this cache from an unpadded one."""
    loop.edit(lambda cache: cache[1:, :, 3:5])
    return loop.step([[1] * 3], 1)


def column_deleted(loop, original):
    loop.edit(lambda cache: np.delete(cache, 4, axis=2))
    return loop.step([[1] * 8, [0] * 3 + [1] * 5], 1)


def joined(loop, original):
    loop.edit(lambda cache: np.pad(cache, [(0, 0), (0, 0), (2, 0), (0, 0)]))
    return loop.step([[0] * 2 + [1] * 9, [0] * 5 + [1] * 6], 1)


def brought(loop, original):
    loop.cache = original
    return loop.step(np.pad(LEFT, [(0, 0), (0, 1)], constant_values=1), 1)


def paused(loop, original):
    loop.step([[1] * 9, [*LEFT[1], 0]], 1)
    return loop.step([[1] * 10, [*LEFT[1], 0, 1]], 1)


@pytest.mark.xdist_group("anyone")
@pytest.mark.parametrize("call", [hidden, trimmed, cut_at_both_ends, column_deleted, joined, brought, paused])
@pytest.mark.parametrize("form", COMPACTING)
def test_a_caller_may_edit_the_cache_and_the_mask(form, call):
    name, _ = COMPACTING[form]
    before, after = Loop(fixture(name)), Loop(compacting(form))
    for loop in (before, after):
        loop.step(LEFT, 8, use_cache_branch=[False])
    cache = before.cache
    assert_same(call(after, cache), call(before, cache), 2e-2 if "fp16" in name else 5e-4)


@pytest.mark.xdist_group("anyone")
@pytest.mark.parametrize("form", ["cuda", "skip-padding"])
def test_a_left_padded_batch_still_shares_buffers(form):
    before, after = Loop(fixture(COMPACTING[form][0])), Loop(compacting(form)).start(2, 12)
    before.step(LEFT, 8)
    after.step_in_place(LEFT, 8)
    mask = np.pad(LEFT, [(0, 0), (0, 1)], constant_values=1)
    assert_same(after.step_in_place(mask, 1), before.step(mask, 1), 2e-2)


def test_a_declared_buffer_is_written_by_the_kernel_itself():
    result = gqa_fuser.fuse(fixture("optimum-llama-fp16"), options=Options(target="cuda", shared_buffer=True))
    assert [node.output[1] for node in gqa_nodes(result.model)] == ["present.0.key", "present.1.key"]
    unenforced = {each.code for each in result.report.restrictions if not each.enforced}
    assert unenforced == {"spare_slots", "cache_history"} <= set(result.report.kept_by_consumer)
    assert result.report.caller == "shared-buffer"


@pytest.mark.parametrize("options", [{"layout": "transformers.js"}, {}])
def test_a_buffer_cannot_be_declared_where_none_can_be_shared(options, tmp_path):
    with pytest.raises(UsageError, match="--shared-buffer cannot be used"):
        gqa_fuser.fuse(fixture("dynamo-llama-nomask"), tmp_path, Options(shared_buffer=True, **options))


@pytest.mark.parametrize("options", [{}, {"target": "portable"}, {"skip_padding": True}, {"last_token_logits": True}])
@pytest.mark.parametrize("name", ["optimum-llama", "optimum-gptj"])
def test_one_row_of_positions_serves_a_batch(name, options):
    fused = gqa_fuser.fuse(fixture(name), options=Options(verify=False, **options)).model
    expected = Loop(fixture(name)).step([[1] * 6] * 3, 6, position_ids=[range(6)])
    found = Loop(fused).step([[1] * 6] * 3, 6, position_ids=[range(6)])
    assert_same(found, expected[:, -found.shape[1] :])


def decoder(reading, seed=0, layers=1):
    return fuzzed.build(
        Case(seed, synthetic.Variant(layers=layers), synthetic.Spelling(), (), frozenset([reading]), {})
    )[0]


@pytest.mark.parametrize("seed", range(6))
def test_a_prefix_in_the_cache_is_not_taken_for_a_buffer(seed):
    model = decoder("extends_mask", seed)
    result = gqa_fuser.fuse(model)
    assert result.report.fused and not result.report.shared_buffer
    assert_same(Loop(result.model).step([[1] * 6], 2), Loop(model).step([[1] * 6], 2))
    assert np.isfinite(Loop(model).start(1, 4).step([[1] * 3], 2)).all()
    with pytest.raises(Exception, match=r"\[spare_slots\].*--shared-buffer"):
        Loop(result.model).start(1, 4).step([[1] * 3], 2)
    declared = Loop(gqa_fuser.fuse(model, options=Options(shared_buffer=True)).model).start(1, 4)
    assert_same(declared.step_in_place([[1] * 2], 2), Loop(model).step([[1] * 2], 2))


def test_nor_is_a_prefix_in_one_layers_cache():
    model = decoder("last_layer_extends", layers=2)
    loops = [Loop(model), Loop(gqa_fuser.fuse(model).model)]
    for loop in loops:
        loop.cache = {name: value[:, :, : 6 if ".1." in name else 2] for name, value in loop.start(1, 6).cache.items()}
    assert np.isfinite(loops[0].step([[1] * 3], 1)).all()
    with pytest.raises(Exception, match=r"\[cache_lengths\]"):
        loops[1].step([[1] * 3], 1)


@pytest.mark.parametrize(("name", "is_ambiguous"), [("optimum1x-llama", True), ("optimum-llama", False)])
def test_one_token_starts_a_buffer_unless_the_export_broadcasts_its_mask(name, is_ambiguous):
    fused = gqa_fuser.fuse(fixture(name)).model
    for model in (fused, gqa_fuser.fuse(fused, options=Options(padding="right")).model):
        loop = Loop(model).start(1, 6)
        if is_ambiguous:
            with pytest.raises(Exception, match=r"\[spare_slots\].*--shared-buffer"):
                loop.step_in_place([[1]], 1)
        else:
            assert_same(loop.step_in_place([[1]], 1), Loop(fixture(name)).step([[1]], 1))


@pytest.mark.parametrize("seed", range(1, 8))
def test_segment_0_is_no_padding(seed):
    model = decoder("segments", seed)
    result = gqa_fuser.fuse(model)
    segments = {"attention_mask": [[0] * 4 + [1] * 3 + [2] * 2]}
    assert result.report.fused
    assert_same(Loop(result.model).step([[1] * 9], 9, **segments), Loop(model).step([[1] * 9], 9, **segments))


def ragged(loop):
    loop.step([[1] * 6, [1] * 3 + [0] * 3], 6)
    loop.step([[1] * 7, [1] * 4 + [0] * 3], 1)
    return loop.step([[1] * 8, [1] * 5 + [0] * 3], 1)


def rewritten_builders(command, **options):
    built = onnx.load(fixture("genai-llama"))
    result = gqa_fuser.unfuse(built) if command == "unfuse" else gqa_fuser.fuse(built, options=Options(**options))
    assert all(each.enforced for each in result.report.restrictions)
    return result.model


@pytest.mark.parametrize("command", ["fuse", "unfuse"])
def test_the_builders_model_keeps_its_reading_of_the_mask(command):
    model = rewritten_builders(command)
    again = [gqa_fuser.fuse(model, options=Options(packed_qkv=False))]
    again += [gqa_fuser.unfuse(model)] if command == "fuse" else []
    assert all(each.report.ok for each in again)
    for each in (model, *(each.model for each in again)):
        assert_same(ragged(Loop(each)), ragged(Loop(fixture("genai-llama"))))


@pytest.mark.parametrize(
    "options", [{"command": "fuse"}, {"command": "fuse", "target": "portable"}, {"command": "unfuse"}]
)
def test_the_builders_own_cache_can_be_brought(options):
    before, after = Loop(fixture("genai-llama")), Loop(rewritten_builders(**options))
    mask = np.array([[1] * 8, [1] * 3 + [0] * 3 + [1] * 2])
    before.step(mask[:, :6], 6)
    before.step(mask[:, :7], 1)
    after.cache = before.cache
    assert_same(after.step(mask, 1), before.step(mask, 1))


@pytest.mark.parametrize("options", [{"padding": "any"}, {"target": "portable"}])
def test_a_form_that_would_hide_a_ragged_rows_token_raises(options):
    model = gqa_fuser.fuse(onnx.load(fixture("genai-llama")), options=Options(**options)).model
    with pytest.raises(Exception, match=r"\[new_padding\]"):
        ragged(Loop(model))


def test_the_builders_present_is_as_wide_as_the_mask_if_every_row_is_short():
    loops = [Loop(fixture("genai-llama")), Loop(rewritten_builders("fuse"))]
    for width in (10, 11):
        assert_same(*(loop.step([[1] * (width - 4) + [0] * 4], 1) for loop in loops))


def test_an_unfused_merged_decoder_raises_on_a_prompts_narrow_mask():
    unfused = gqa_fuser.unfuse(gqa_fuser.fuse(fixture("optimum116-llama-merged")).model).model
    with pytest.raises(Exception, match=r"\[mask_width\]"):
        Loop(unfused).step([[1] * 3], 3, attention_mask=[[1]], use_cache_branch=[False])


def test_a_mask_that_is_narrowed_to_a_byte_must_be_binary():
    model = synthetic.build()
    redirect(model, "attention_mask", lambda mask: add_node(model, "Cast", mask, to=onnx.TensorProto.UINT8))
    with pytest.raises(Exception, match=r"\[binary_mask\]"):
        Loop(gqa_fuser.fuse(model).model).step([[1, 256, 1]], 3)


def test_a_static_cache_keeps_its_later_slots():
    source = FIXTURES / "recent/dynamo-llama-tensorscatter/model.onnx"

    def played(loop):
        loop.start(1, 0)
        slots = np.arange(loop.pasts[0].shape[2])
        for start, end in ((0, 8), (3, 4), (8, 9)):
            logits = loop.step([[1] * end], end - start, attention_mask=[slots < end], write_indices=[start])
        return logits

    assert_same(played(Loop(gqa_fuser.fuse(source).model)), played(Loop(source)))


def test_directml_gets_only_models_that_can_share_buffers():
    report = gqa_fuser.fuse(fixture("dynamo-llama-nomask"), options=Options(target="dml")).report
    assert {layer.refusal.code for layer in report.layers} == {"target_feature"}
    assert not gqa_fuser.inspect(decoder("extends_mask"), Options(target="dml")).fused
    assert gqa_fuser.inspect(decoder("extends_mask"), Options(target="dml", shared_buffer=True)).ok
    fused = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(target="dml")).model
    found = {each.name: each.status for each in gqa_fuser.verify(fixture("optimum-llama"), fused).scenarios}
    assert found["left-padded batch"] == "ok" and not {"wrong", "failed"} & set(found.values())


@pytest.mark.parametrize("target", [each.name for each in gqa_fuser.targets().targets])
def test_no_target_has_a_restriction_that_nothing_checks(target):
    names = (
        ["optimum-llama-fp16"] if target in ("cuda", "trt-rtx") else ["optimum-llama", "optimum-mistral", "genai-llama"]
    )
    reports = [gqa_fuser.inspect(fixture(name), Options(target=target)) for name in names]
    assert reports[0].ok and all(each.enforced for report in reports for each in report.restrictions)


@pytest.mark.parametrize("bias", [280, 1000])
def test_float32s_own_rounding_of_huge_scores_is_no_fault(bias):
    model = onnx.load(fixture("optimum-phi"))
    parts = ("layers.0/self_attn/q_proj", "layers.0/self_attn/k_proj")
    names = {name for node in model.graph.node if any(part in node.name for part in parts) for name in node.input}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in names):
        values = numpy_helper.to_array(tensor).copy()
        values[..., 31::32] = bias if values.ndim == 1 else 0
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    result = gqa_fuser.fuse(model)
    assert result.report.ok and result.report.max_error > 5e-4
    assert_same(Loop(result.model).step([[1] * 12], 12), Loop(model).step([[1] * 12], 12), 5e-2)


def test_quantized_activations_are_measured_as_a_loss_and_can_be_retargeted():
    portable = gqa_fuser.fuse(fixture("optimum-llama-q8"), options=Options(target="portable"))
    assert 0 <= portable.report.loss.divergence < 0.1 and not portable.report.warnings
    assert gqa_fuser.fuse(portable.model).report.ok
    assert gqa_fuser.fuse(fixture("optimum-llama")).report.loss is None


@pytest.mark.parametrize("command", [gqa_fuser.fuse, gqa_fuser.unfuse])
def test_positions_that_the_kernel_does_not_read_in_a_prompt_raise(command):
    model = onnx.load(fixture("genai-llama"))
    add_input(model, "position_ids", onnx.TensorProto.INT64, ["batch_size", "sequence_length"])
    for node in gqa_nodes(model):
        node.input[9:] = ["position_ids"]
    rewritten = command(model).model
    shifted, restarted = [np.arange(6) + 9], [np.arange(6) % 4]
    assert_same(*(Loop(each).step([[1] * 6], 6, position_ids=shifted) for each in (rewritten, model)))
    assert_same(*(Loop(each).step([[1] * 9], 6, position_ids=restarted) for each in (rewritten, model)))
    with pytest.raises(Exception, match=r"\[prompt_positions\]"):
        Loop(rewritten).step([[1] * 6], 6, position_ids=restarted)
