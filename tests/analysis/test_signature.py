"""Roles come from what the graph does with each input. A role that the user states is checked."""

import json
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import MANIFEST, command, fixture, having
from support.decoder import Decoder, open_session, script
from support.edits import add_input, add_node, declare, redirect, renamed
from support.judge import judge
from support.synthetic import HIDDEN, VOCABULARY, Variant, build, save

import gqa_fuser
from gqa_fuser import Options, UsageError

BY_USUAL_NAME = {
    "input_ids": "tokens",
    "inputs_embeds": "embeddings",
    "attention_mask": "mask",
    "position_ids": "positions",
    "use_cache_branch": "branch",
    "encoder_hidden_states": "encoder_states",
    "token_type_ids": "unknown",
}
B, S, T = "batch_size", "sequence_length", "past_sequence_length + sequence_length"
KEY = "past_key_values.0.key"


def signature(model, **options):
    return {entry.name: entry for entry in gqa_fuser.inspect(model, Options(**options)).signature}


def roles(model, **options):
    return {name: entry.role for name, entry in signature(model, **options).items()}


@pytest.mark.parametrize("name", MANIFEST)
def test_roles_follow_from_the_graph_whatever_the_names_and_their_order(name):
    model = onnx.load(fixture(name))
    names = [value.name for value in model.graph.input]
    usual = {own: MANIFEST[name].get("io_roles", {}).get(own, own) for own in names}
    misleading = dict(zip(names, [*names[1:], names[0]], strict=True))
    model = renamed(model, misleading)
    inputs = random.Random(name).sample(list(model.graph.input), len(names))
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    assert roles(model) == {misleading[own]: BY_USUAL_NAME.get(usual[own], "state") for own in names}


def test_inspect_shows_it_as_text_and_as_json():
    path = fixture("optimum-whisper")
    entries = json.loads(command("inspect", path, "--json").stdout)["signature"]
    assert [entry["name"] for entry in entries] == [value.name for value in onnx.load(path).graph.input]
    states = {(entry["kind"], entry["length"]) for entry in entries if entry["role"] == "state"}
    assert states == {("growing", "past_sequence_length"), ("cross", "encoder_sequence_length")}
    assert entries[2]["output"] == "present.0.decoder.key"
    assert "past_key_values.0.encoder.key and 3 more  state (cross)" in command("inspect", path, "-v").stdout


def test_the_logits_need_not_be_the_first_output():
    model = build()
    model.graph.output.append(model.graph.output.pop(0))
    result = gqa_fuser.fuse(model, options=Options(last_token_logits=True))
    assert result.model.graph.output[-1].type.tensor_type.shape.dim[1].dim_value == 1
    assert gqa_fuser.verify(build(), result.model).ok


def trimmed(model):
    for node in [node for node in model.graph.node if node.output[0].startswith("present.0")]:
        node.input[0] = add_node(model, "Slice", node.input[0], [-6], [2**62], [2])
    return model


def in_place(model):
    for node in [node for node in model.graph.node if node.op_type == "Concat" and node.input[0].startswith("past")]:
        slots = add_node(model, "ConstantOfShape", add_node(model, "Shape", node.input[1]))
        node.input.insert(1, add_node(model, "Cast", slots, to=TensorProto.INT64))
        node.op_type = "ScatterElements"
    return model


def with_a_running_sum(model):
    state = add_input(model, "sum", TensorProto.FLOAT, [B, 1, HIDDEN])
    embedded = next(node for node in model.graph.node if node.op_type == "Gather" and "input_ids" in node.input)
    redirect(model, embedded.output[0], lambda x: add_node(model, "Add", x, state))
    total = add_node(model, "ReduceSum", model.graph.node[-1].output[0], [1])
    model.graph.output.append(helper.make_tensor_value_info(total, TensorProto.FLOAT, [B, 1, HIDDEN]))
    return model


def with_windows(model):
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention":
            node.attribute.append(helper.make_attribute("sliding_window_cache", 1))
    return model


@pytest.mark.parametrize(
    ("make", "name", "kind"),
    [
        (build, KEY, "growing"),
        (lambda: trimmed(build()), KEY, "trimmed"),
        (lambda: in_place(build()), KEY, "static"),
        (lambda: with_windows(onnx.load(fixture("genai-gemma2"))), KEY, "windowed"),
        (lambda: with_a_running_sum(build()), "sum", "recurrent"),
    ],
)
def test_each_kind_of_state(make, name, kind):
    entry = signature(make())[name]
    assert (entry.role, entry.kind) == ("state", kind) and entry.output


def test_a_trimmed_cache_has_its_own_length():
    report = gqa_fuser.inspect(trimmed(build(Variant(layers=2))))
    lengths = {entry.kind: entry.length for entry in report.signature if entry.role == "state"}
    assert lengths["trimmed"] != lengths["growing"]
    assert report.layers[0].refusal.code == "cache_update"  # its mask has the other cache's length


def two_decoders():
    """Side by side on the same tokens, each with a cache of its own length and no mask."""
    first, second = (build(Variant(twist="ignores_padding")) for _ in range(2))
    own = {name for node in second.graph.node for name in (*node.input, *node.output)} - {"input_ids", "position_ids"}
    second = declare(renamed(second, {name: f"other/{name}" for name in own}), "other/past", 2, "other_past")
    declare(second, "other/present", 2, "other_past + sequence_length")
    for node in second.graph.node:
        node.name = node.name and f"other/{node.name}"
    first.graph.node.extend(second.graph.node)
    first.graph.initializer.extend(second.graph.initializer)
    first.graph.input.extend(value for value in second.graph.input if value.name.startswith("other/past"))
    first.graph.output.extend(second.graph.output)
    return first


def test_independent_caches_keep_their_own_lengths(tmp_path):
    original = save(two_decoders(), tmp_path)
    report = gqa_fuser.fuse(original, fused := tmp_path / "fused.onnx").report
    assert {entry.length for entry in report.signature if entry.kind == "growing"} == {
        "past_sequence_length",
        "other_past",
    }
    assert report.fused == 2 and "cache_lengths" not in {each.code for each in report.restrictions}
    noise = np.random.default_rng(0)
    feeds = {"input_ids": [[5, 6]], "attention_mask": [[1] * 6], "position_ids": [[4, 5]]}
    for entry in report.signature[3:]:
        feeds[entry.name] = noise.standard_normal((1, 2, 9 if "other" in entry.name else 4, 16), np.float32)
    for want, got in zip(*(open_session(path).run(None, feeds) for path in (original, fused)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_caches_that_share_a_mask_have_one_length_however_they_are_declared():
    found = signature(declare(build(Variant(layers=2)), "past_key_values.1", 2, "another"))
    assert {entry.length for entry in found.values() if entry.role == "state"} == {"past_sequence_length"}


def test_a_mask_of_another_sequence_is_not_the_decoders():
    model = onnx.load(fixture("optimum-whisper"))
    mask = add_input(model, "attention_mask", TensorProto.FLOAT, [B, "encoder_sequence_length"])
    for branch in (each.g for each in model.graph.node[0].attribute):
        softmax = [node for node in branch.node if node.op_type == "Softmax"][1]
        branch.node.insert(
            list(branch.node).index(softmax), helper.make_node("Add", [softmax.input[0], mask], ["masked"])
        )
        softmax.input[0] = "masked"
    entry = signature(model)[mask]
    assert (entry.role, entry.length) == ("encoder_mask", "encoder_sequence_length")


def test_an_input_that_goes_into_the_scores_as_it_is():
    entry = signature(build(Variant(twist="mask_input")))["extra"]
    assert (entry.role, entry.kind, entry.length) == ("score_mask", "additive", T)


def with_two_masks():
    """The second only ever shows more keys, and nothing in the graph's structure says so."""
    model = build()
    other = add_input(model, "shown", TensorProto.INT64, [B, T])
    test = next(node for node in model.graph.node if "attention_mask" in node.input)
    shown = add_node(model, "Cast", other, to=TensorProto.BOOL)
    always = add_node(model, "Or", shown, add_node(model, "Not", shown))
    return redirect(model, test.output[0], lambda mask: add_node(model, "And", mask, always))


def with_documents():
    model = build()
    test = next(node for node in model.graph.node if "attention_mask" in node.input)
    last = add_node(model, "Slice", "attention_mask", [-1], [2**62], [1])
    test.CopyFrom(helper.make_node("Equal", ["attention_mask", last], test.output))
    return model


def with_two_tables():
    """Tokens and learned positions that nothing tells apart."""
    model = build(Variant(rotary=None))
    embedded = next(node for node in model.graph.node if node.op_type == "Gather" and "input_ids" in node.input)
    table = np.random.default_rng(3).standard_normal((VOCABULARY, HIDDEN), np.float32)
    rows = add_node(model, "Gather", table, "position_ids")
    add_node(model, "Shape", "position_ids")
    return redirect(model, embedded.output[0], lambda x: add_node(model, "Add", x, rows))


def test_what_is_not_proven_is_unknown():
    assert roles(with_documents())["attention_mask"] == "unknown"
    assert [roles(with_two_masks())[name] for name in ("attention_mask", "shown")] == ["unknown", "unknown"]
    assert [roles(with_two_tables())[name] for name in ("input_ids", "position_ids")] == ["unknown", "unknown"]
    assert roles(build(Variant(twist="ignores_padding")))["attention_mask"] == "unused"


def test_a_stated_role_settles_a_tie_and_stays_with_the_fused_model(tmp_path):
    original, fused = save(with_two_tables(), tmp_path), tmp_path / "fused.onnx"
    done = command("fuse", original, "-o", fused, "--role", "input_ids=tokens", "--json")
    entries = [(entry["role"], entry["stated"]) for entry in json.loads(done.stdout)["signature"]]
    assert entries[:3] == [("tokens", True), ("mask", False), ("positions", False)]
    assert not having("WRONG", {name: verdict for name, (verdict, _) in judge(original, fused).items()})
    assert roles(fused)["position_ids"] == "positions" and gqa_fuser.verify(original, fused).ok


def test_a_refusal_says_which_role_would_help():
    (layer,) = gqa_fuser.inspect(with_two_masks()).layers
    assert "--role INPUT=mask" in layer.refusal.advice and "'attention_mask'" in layer.refusal.advice
    assert roles(with_two_masks(), roles={"attention_mask": "mask"})["attention_mask"] == "mask"


def test_the_last_token_needs_the_role_of_a_mask_that_nothing_reads(tmp_path):
    original, fused = save(build(Variant(twist="ignores_padding")), tmp_path), tmp_path / "fused.onnx"
    with pytest.raises(UsageError, match="--role attention_mask=mask"):
        gqa_fuser.fuse(original, fused, Options(last_token_logits=True))
    gqa_fuser.fuse(original, fused, Options(last_token_logits=True, roles={"attention_mask": "mask"}))
    steps = script(np.array([[1, 1, 1, 1], [1, 1, 0, 0]]), [])
    (whole,), (last,) = (Decoder(open_session(path)).play(steps) for path in (original, fused))
    np.testing.assert_allclose(last[:, 0], whole[[0, 1], [3, 1]], atol=1e-4)


@pytest.mark.parametrize(
    ("make", "stated", "objection"),
    [
        (build, {"mask": "mask"}, "no input of the model. It has: input_ids, attention_mask"),
        (build, {"attention_mask": "padding"}, "not a role. Choose one of: tokens"),
        (build, {"position_ids": "mask"}, "gives it the role positions"),
        (build, {"attention_mask": "positions", "position_ids": "mask"}, "gives it the role mask"),
        (with_documents, {"attention_mask": "mask"}, "compared with each other"),
        (with_two_masks, {"shown": "state"}, "only the graph can show that role"),
        (with_two_masks, {"shown": "slots"}, r"integers of shape \[new\]"),
        (with_two_masks, {"shown": "tokens"}, "selects no rows"),
        (with_two_masks, {"shown": "positions"}, "'position_ids' has the role positions"),
        (with_two_masks, {"shown": "mask", "attention_mask": "mask"}, "'shown' has the role mask"),
        (with_two_tables, {"position_ids": "encoder_mask"}, "does not go into the scores"),
    ],
)
def test_a_stated_role_is_checked(make, stated, objection):
    with pytest.raises(UsageError, match=objection):
        gqa_fuser.inspect(make(), Options(roles=stated))


def test_stating_what_is_derived_changes_nothing():
    stated = {"attention_mask": "mask", KEY: "state"}
    assert gqa_fuser.inspect(build(), Options(roles=stated)) == gqa_fuser.inspect(build())
