"""Validation drops the nodes that repeat an earlier one. That must not hide a fault in any of them."""

import onnx
import pytest
from onnx import TensorProto, helper

from gqa_fuser import InputError
from gqa_fuser.files.read import load
from gqa_fuser.runtime import session

PAIRS = 600


def repetitive():
    """Each pair of nodes computes x + 1 again."""
    nodes = []
    for number in range(PAIRS):
        nodes.append(helper.make_node("Constant", [], [f"one{number}"], f"constant{number}", value_float=1.0))
        nodes.append(helper.make_node("Add", ["x", f"one{number}"], [f"sum{number}"], f"add{number}"))
    x, first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in ("x", "sum0", "sum599"))
    graph = helper.make_graph(nodes, "repetitive", [x], [first, last])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def test_only_the_distinct_nodes_and_the_outputs_are_resolved(monkeypatch):
    resolved = []
    resolve = session.resolve
    monkeypatch.setattr(session, "resolve", lambda model: resolved.append(model) or resolve(model))
    assert load(repetitive()).node_count == 2 * PAIRS
    assert [len(onnx.load_from_string(model).graph.node) for model in resolved] == [3]


def name_twice(graph):
    graph.node[21].name = "add3"


def tensor_twice(graph):
    graph.node[21].output[0] = "sum3"


def input_twice(graph):
    graph.node[21].output[0] = "x"


def other_type(graph):
    graph.node[20].attribute[0].CopyFrom(helper.make_attribute("value_int", 1))


def other_attribute(graph):
    graph.node[21].attribute.append(helper.make_attribute("axis", 1))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (name_twice, "add3"),
        (tensor_twice, "sum3"),
        (input_twice, "'x'"),
        (other_type, "add10"),
        (other_attribute, "axis"),
    ],
)
def test_a_fault_in_one_of_them_is_reported(edit, words):
    model = repetitive()
    edit(model.graph)
    with pytest.raises(InputError, match=words):
        load(model)
