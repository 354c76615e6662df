"""A fragment holds just what its results need, in an order that runs."""

import numpy as np

from gqa_fuser.graph.build import Builder


def test_unused_nodes_go_and_a_tensor_may_be_read_before_it_is_made():
    b = Builder(17, {"x", "y"}, "new")
    b.op("Cos", b.op("Sin", "x"))
    late = b.name("late")
    b.node("Add", [b.op("Neg", late), np.ones(1, np.float32)], ["y"])
    b.node("Abs", ["x"], [late])
    assert (b.taken_over, set(b.borrowed)) == (["y"], {"x"})
    kinds = [node.op_type for node in b.finish()]
    assert sorted(kinds) == ["Abs", "Add", "Constant", "Neg"] and kinds.index("Abs") < kinds.index("Neg") < 3


def test_an_operation_is_made_once_and_names_are_new():
    taken = {"x", "new/Neg", "new/node_Neg"}
    b = Builder(17, set(taken), "new")
    assert b.op("Neg", "x") == b.op("Neg", "x")
    b.node("Identity", [b.op("Neg", "x")], ["y"])
    negation, _ = b.finish()
    assert not {negation.name, *negation.output} & taken


def test_a_long_chain():
    b = Builder(17, set(), "new")
    tensor = "x"
    for _ in range(3000):
        tensor = b.op("Neg", tensor)
    b.node("Identity", [tensor], ["y"])
    assert len({node.name for node in b.finish()}) == 3001
