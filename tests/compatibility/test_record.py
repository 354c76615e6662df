"""The record in a fused model: everything that a later run needs is in it, and format 1 is migrated."""

import json
from dataclasses import replace

import onnx
import onnx_graphsurgeon as gs
import pytest
from support import all_nodes, attributes, fixture, gqa_nodes
from support.edits import renamed
from support.released import RELEASED

import gqa_fuser
from gqa_fuser import InputError, Options

FOR_1_23 = Options(padding="right", ort_version="1.23")


def record(model):
    return json.loads(next(entry.value for entry in model.metadata_props if entry.key == "gqa_fuser"))


def without_doc_strings(model):
    for node in all_nodes(model.graph):
        node.ClearField("doc_string")
    return model


def without_node_names(model):
    for node in all_nodes(model.graph):
        node.ClearField("name")
    return model


def without_metadata(model):
    model.ClearField("metadata_props")
    return model


def with_other_tensor_names(model):
    outputs = {value.name for value in model.graph.output}
    inner = [name for node in model.graph.node for name in node.output if name and name not in outputs]
    return renamed(model, {name: f"t{number}" for number, name in enumerate(inner)})


@pytest.mark.parametrize("name", ["optimum-mistral", "optimum116-llama-merged"])
def test_names_and_doc_strings_are_only_for_people(name):
    fused = gqa_fuser.fuse(fixture(name), options=FOR_1_23)
    stripped = with_other_tensor_names(without_node_names(without_doc_strings(fused.model)))
    report = gqa_fuser.inspect(stripped, replace(FOR_1_23, max_positions=fused.report.max_positions))
    assert report.ok and report.restrictions == fused.report.restrictions
    assert [(layer.status, layer.attention) for layer in report.layers] == [
        ("kept", layer.attention) for layer in fused.report.layers
    ]


@pytest.mark.parametrize("strip", [without_doc_strings, without_node_names, without_metadata])
def test_format_1_keeps_its_window_when_a_tool_has_stripped_part_of_it(strip):
    again = gqa_fuser.fuse(
        strip(onnx.load(RELEASED["ffd6c70-mistral-right-1.23"].path)), options=Options(padding="right")
    )
    assert {attributes(node)["local_window_size"] for node in gqa_nodes(again.model)} == {8}
    assert gqa_fuser.verify(fixture("optimum-mistral"), again.model).ok


@pytest.mark.parametrize(
    ("released", "original", "options"),
    [
        ("mistral-right-1.23", "optimum-mistral", FOR_1_23),
        ("merged-right", "optimum116-llama-merged", Options(padding="right")),
    ],
)
def test_format_1_migrates_to_what_is_written_today(released, original, options):
    old = onnx.load(RELEASED[f"ffd6c70-{released}"].path)
    options = replace(options, max_positions=record(old)["max_positions"])
    migrated = gqa_fuser.fuse(old, options=options).model
    fresh = gqa_fuser.fuse(fixture(original), options=options).model
    assert (record(old)["format"], record(migrated)["format"]) == (1, 3) and set(record(old)) < set(record(migrated))
    assert migrated_layers(migrated) == migrated_layers(fresh)


def migrated_layers(model):
    """An earlier format does not say whether the original broadcast a mask, so that is assumed, and has a guard."""
    return [
        (layer["form"], set(layer["traits"]) - {"broadcasts_mask"}, set(layer["guards"]) - {"spare_slots"})
        for layer in record(model)["layers"]
    ]


def through_graphsurgeon(model):
    return without_metadata(gs.export_onnx(gs.import_onnx(model)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-mistral", FOR_1_23),
        ("optimum-mistral", replace(FOR_1_23, guard=False, do_rotary=False)),
        ("optimum-llama", Options(padding="right", do_rotary=True)),
        ("optimum116-llama-merged", Options()),
    ],
)
def test_a_node_that_needs_its_lost_record_is_not_guessed_at(name, options):
    stripped = through_graphsurgeon(gqa_fuser.fuse(fixture(name), options=options).model)
    report = gqa_fuser.fuse(stripped).report
    assert {layer.status for layer in report.layers} == {"refused"}
    assert "another tool has dropped" in report.layers[0].refusal.found


def test_any_other_node_is_read_without_its_record():
    stripped = through_graphsurgeon(gqa_fuser.fuse(fixture("optimum-llama")).model)
    again = gqa_fuser.fuse(stripped, options=Options(padding="right"))
    assert again.report.fused == 2 and gqa_fuser.verify(fixture("optimum-llama"), again.model).ok


def test_a_layer_whose_guards_are_gone_is_written_again():
    model = gqa_fuser.fuse(fixture("optimum-llama"), options=Options(padding="right")).model
    assert {layer.status for layer in gqa_fuser.inspect(model, Options(padding="right")).layers} == {"kept"}
    last = next(node for node in model.graph.node if gqa_nodes(model)[0].input[5] in node.output)
    guard = next(node for node in model.graph.node if last.input[0] in node.output)
    last.input[0] = guard.input[0]
    assert {layer.status for layer in gqa_fuser.inspect(model, Options(padding="right")).layers} == {"fused"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: json.dumps(content | {"format": 4}), "a later gqa-fuser.*Upgrade"),
        (lambda content: json.dumps(content)[:-9], "is damaged"),
        (lambda content: json.dumps(content | {"layers": [{}]}), "is damaged"),
        (lambda content: "[]", "is damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_an_error(change, message):
    model = gqa_fuser.fuse(fixture("optimum-mistral"), options=Options(padding="right", verify=False)).model
    model.metadata_props[-1].value = change(record(model))
    with pytest.raises(InputError, match=message):
        gqa_fuser.inspect(model)
