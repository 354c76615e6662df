"""Every restriction is tripped by a real run, and its guard survives the tools that people run afterwards."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto
from support import fixture, require_modules
from support.caches import CAPACITY, CutShort, Spans, Static
from support.decoder import open_session
from support.edits import add_node, declare, redirect
from support.synthetic import Variant, build, save

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.lower.restrictions import RESTRICTIONS

RIGHT = Options(padding="right")
HALF_FOR_CUDA = Options(target="cuda", precision="fp16", verify=False)
SHARED = Options(shared_buffer=True)
FINE = [[1, 1, 1, 1, 1]]


def feeds(session, mask, new, past=None, **given):
    mask = np.array(mask)
    batch, width = mask.shape
    past = width - new if past is None else past
    values = {
        "input_ids": np.arange(batch * new).reshape(batch, new) + 5,
        "attention_mask": mask,
        "position_ids": np.maximum((mask != 0).cumsum(axis=1) - 1, 0)[:, -new:],
        "use_cache_branch": np.array([past > 0]),
        "token_type_ids": mask * 0,
    }
    found = {}
    for each in session.get_inputs():
        value = given.get(each.name, values.get(each.name))
        if value is None or isinstance(value, int):
            slots = each.shape[2] if isinstance(each.shape[2], int) else past
            shape = (batch, each.shape[1], slots if value is None else value, each.shape[3])
            value = np.random.default_rng(len(found)).standard_normal(shape, np.float32)
        found[each.name] = np.asarray(value, np.float16 if each.type == "tensor(float16)" else None)
    return found


def without_presents():
    model = build()
    del model.graph.output[1:]
    return model


def with_a_mask_that_lifts_causality(model=None):
    """Where the mask holds 7, a key is visible to all. No probe has that value."""
    model = model or build(Variant(twist="alibi"))
    causal = next(node for node in model.graph.node if node.op_type == "GreaterOrEqual")
    mask = next(
        node.input[0] for node in model.graph.node if node.op_type == "Cast" and node.attribute[0].i == TensorProto.BOOL
    )
    lifted = add_node(model, "Unsqueeze", add_node(model, "Equal", mask, np.int64(7)), [1, 2])
    return redirect(model, causal.output[0], lambda visible: add_node(model, "Or", visible, lifted))


def written_at_its_positions():
    class Written(Static):
        def count(self):
            self.total = self.constant([CAPACITY])
            self.slots = self.op("Unsqueeze", self.positions, [1, 3])
            self.mask = self.constant(np.ones((1, CAPACITY), np.int64))

    return Written("ScatterElements", layers=1).model()


def with_an_arithmetic_mask():
    model = build()
    test = next(node for node in model.graph.node if "attention_mask" in node.input)
    test.CopyFrom(
        onnx.helper.make_node("Equal", ["attention_mask", add_node(model, "Identity", np.int64(1))], test.output)
    )
    return model


@dataclass(frozen=True)
class Trip:
    make: object
    options: Options
    mask: list
    new: int
    odd: dict = field(default_factory=dict)


def merged():
    return onnx.load(fixture("optimum116-llama-merged"))


def two_declared_lengths():
    return declare(build(Variant(layers=2)), "past_key_values.1", 2, "another")


SECOND_LAYER = {"past_key_values.1.key": 0, "past_key_values.1.value": 0}
GUARDED = {
    "one_token": Trip(merged, Options(), FINE, 2),
    "binary_mask": Trip(with_an_arithmetic_mask, Options(), [[1, 2, 1]], 3),
    "cache_lengths": Trip(two_declared_lengths, Options(), FINE, 1, SECOND_LAYER),
    "mask_width": Trip(build, Options(), FINE, 1, {"past": 2}),
    "spare_slots": Trip(build, Options(), [[1]], 1, {"past": 6}),
    "token_inputs": Trip(build, Options(), FINE, 3, {"position_ids": [[3, 4]]}),
    "right_padding": Trip(build, RIGHT, [[0, 1, 1]], 3),
    "padded_past": Trip(without_presents, RIGHT, [[1, 1, 0, 1]], 1),
    "window_gap": Trip(lambda: build(Variant(window=3)), RIGHT, [[1, 1, 0, 1, 1]], 1),
    "positions": Trip(build, RIGHT, FINE, 2, {"position_ids": [[7, 8]]}),
    "max_positions": Trip(build, Options(max_positions=8), FINE, 1, {"position_ids": [[8]]}),
    "causal_bias": Trip(with_a_mask_that_lifts_causality, Options(), [[1, 1, 7]], 3),
    "hidden_padding": Trip(
        lambda: Spans().model(), Options(ort_version="1.30"), [[0, 1, 1]], 3, {"token_type_ids": [[1, 1, 0]]}
    ),
    "no_padding": Trip(
        lambda: build(Variant(window=3)), Options(padding="right", window_cache=True), [[1, 1, 0]], 3, {"past": 4}
    ),
    "unread_keys": Trip(lambda: with_a_mask_that_lifts_causality(CutShort().model()), Options(), [[1] * 6 + [7]], 3),
    "plain_mask": Trip(lambda: CutShort(window=4).model(), HALF_FOR_CUDA, [[1] * 5 + [0, 1]], 3),
    "chunk": Trip(build, Options(target="dml"), FINE, 2, {"past": 8}),
    "growing_cache": Trip(build, Options(target="dml"), FINE, 1),
    "batch_chunk": Trip(build, Options(target="trt-rtx", precision="fp16", verify=False), FINE * 2, 2),
    "new_padding": Trip(build, Options(padding="any", layout="genai", eos_token_id=(2,)), [[1, 1, 1], [1, 1, 0]], 1),
    "write_slots": Trip(written_at_its_positions, Options(), FINE, 2, {"position_ids": [[4, 3]]}),
}


def fused_for(trip, folder):
    output = folder / ("out" if trip.options.layout else "fused.onnx")
    report = gqa_fuser.fuse(trip.make(), output, trip.options).report
    return Path(report.output), {each.code: each.enforced for each in report.restrictions}


def assert_trips(code, session, message=None):
    trip = GUARDED[code]
    assert np.isfinite(
        session.run(None, feeds(session, FINE, 1, past=8 if trip.options.target == "dml" else 4))[0]
    ).all()
    with pytest.raises(Exception, match=message or rf"gqa-fuser guard \[{code}\]"):
        session.run(None, feeds(session, trip.mask, trip.new, **trip.odd))


def test_every_restriction_has_a_test_here():
    in_their_forms_tests = {"later_slots", "blind_tokens", "window_buffer", "short_table", "counted_mask"}
    in_their_forms_tests |= {"graph_capture"}
    in_the_callers_tests = {"cache_history", "batch_angles", "stale_keys", "prompt_positions", "release"}
    known = {each.code for each in RESTRICTIONS} | {"token_inputs"}
    assert known == set(GUARDED) | in_their_forms_tests | in_the_callers_tests


@pytest.mark.parametrize("code", GUARDED)
def test_each_guard_raises(code, tmp_path):
    path, listed = fused_for(GUARDED[code], tmp_path)
    assert listed[code]
    assert_trips(code, open_session(path))


def test_the_kernel_raises_on_chunks_in_a_batch(tmp_path):
    path, listed = fused_for(Trip(build, Options(), FINE, 2), tmp_path)
    session = open_session(path)
    assert listed["batch_chunk"]
    with pytest.raises(Exception, match="batch_size must be 1"):
        session.run(None, feeds(session, FINE * 2, 2))


@pytest.mark.parametrize(
    ("code", "trip"),
    [
        ("spare_slots", Trip(lambda: build(Variant(position_ids=False)), SHARED, [[1]], 1, {"past": 6})),
        ("cache_history", Trip(build, replace(SHARED, padding="right"), [[1, 1, 0, 1, 1]], 1)),
    ],
)
def test_what_a_declared_caller_does_not_do_is_listed_and_not_checked(code, trip, tmp_path):
    path, listed = fused_for(trip, tmp_path)
    sessions = [open_session(each) for each in (save(trip.make(), tmp_path), path)]
    want, got = (session.run(None, feeds(session, trip.mask, trip.new, **trip.odd))[0] for session in sessions)
    assert listed[code] is False and not np.allclose(want, got, atol=1e-2)


def test_a_model_that_cannot_share_a_buffer_takes_no_narrow_mask(tmp_path):
    model = build(Variant(layers=2, position_ids=False, twist="tiled_heads"))
    path, listed = fused_for(Trip(lambda: model, Options(), [[1]], 1), tmp_path)
    session = open_session(path)
    assert "spare_slots" not in listed
    with pytest.raises(Exception, match=r"\[mask_width\]"):
        session.run(None, feeds(session, [[1]], 1, past=6))


def slimmed(path, out):
    require_modules("onnxslim")
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(path)), out)


def scripted(path, out):
    require_modules("onnxscript")
    import onnxscript.optimizer

    onnx.save(onnxscript.optimizer.optimize(onnx.load(path)), out)


def both(path, out):
    slimmed(path, out)
    scripted(out, out)


def optimized_offline(path, out):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(out)
    ort.InferenceSession(path, options)


def optimized_for_transformers(path, out):
    require_modules("torch")
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(path), "gpt2", opt_level=1).save_model_to_file(str(out))


def in_8_bits(path, out):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path, out, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def in_4_bits(path, out):
    require_modules("onnx_ir")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


@pytest.fixture(scope="module")
def fused_models(tmp_path_factory):
    return {code: fused_for(trip, tmp_path_factory.mktemp(code))[0] for code, trip in GUARDED.items()}


@pytest.mark.xdist_group("tools")
@pytest.mark.parametrize(
    "tool", [slimmed, scripted, both, optimized_offline, optimized_for_transformers, in_8_bits, in_4_bits]
)
def test_guards_survive(tool, fused_models, tmp_path):
    for code, path in fused_models.items():
        if (tool, code) == (optimized_for_transformers, "one_token"):
            continue  # it drops the If node of a merged decoder, fused or not, and the result does not load
        if tool is in_8_bits and GUARDED[code].options.precision:
            continue  # it takes float32 only
        tool(path, out := tmp_path / f"{code}.onnx")
        assert_trips(code, open_session(out))


@pytest.mark.xdist_group("tools")
@pytest.mark.parametrize("tool", [slimmed, scripted, optimized_offline])
def test_the_half_of_a_guard_that_stops_a_gpu_survives_too(tool, fused_models, tmp_path):
    """A GPU lets the Gather through. Here it is taken out, so that the Reshape has to fail."""
    tool(fused_models["right_padding"], out := tmp_path / "optimized.onnx")
    model = onnx.load(out)
    for node in [node for node in model.graph.node if node.op_type == "Gather" and "guard" in node.name]:
        node.input[1] = add_node(model, "Mul", node.input[1], np.int64(0))
    assert_trips("right_padding", open_session(save(model, tmp_path)), r"Reshape node.*guard \[right_padding\]")


@pytest.mark.xdist_group("tools")
def test_a_guard_is_found_again_after_an_optimizer(fused_models, tmp_path):
    slimmed(fused_models["right_padding"], out := tmp_path / "slim.onnx")
    again = gqa_fuser.fuse(out).model
    assert {each.status for each in gqa_fuser.verify(build(), again).scenarios if "left" in each.name} == {"ok"}


def test_logits_that_were_already_cut_to_the_last_slot_cannot_follow_the_mask():
    model = build()
    head = [node for node in model.graph.node if node.op_type == "MatMul"][-1]
    head.input[0] = add_node(model, "Slice", head.input[0], [-1], [2**62], [1])
    with pytest.raises(UsageError, match="not chosen by the mask"):
        gqa_fuser.fuse(model, options=Options(last_token_logits=True))
    ours = gqa_fuser.fuse(build(), options=Options(last_token_logits=True)).model
    assert gqa_fuser.fuse(ours, options=Options(last_token_logits=True)).report.ok
