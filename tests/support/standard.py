"""What the tests of `unfuse` share."""

import onnx
from onnx import helper

from support import all_nodes, fixture, gqa_nodes


def assert_standard(model):
    """The checker lets any operator of another domain pass."""
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in all_nodes(model.graph)} == {""}
    assert [each.domain for each in model.opset_import] == [""]


def builder_model(name="genai-llama", layers=slice(None), **attributes):
    """A fixture in memory, with other attributes on its GroupQueryAttention nodes."""
    model = onnx.load(fixture(name))
    for node in gqa_nodes(model)[layers]:
        kept = [each for each in node.attribute if each.name not in attributes]
        changed = [helper.make_attribute(key, value) for key, value in attributes.items()]
        node.CopyFrom(helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain))
        node.attribute.extend([*kept, *changed])
    return model
