"""Decomposition writes standard operators that compute what the fused ones do. Lifting then changes nothing."""

import onnx
import pytest
from onnx import helper
from support import fixture, having, verdicts

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.analysis.derive import derive
from gqa_fuser.decompositions.decompose import expand
from gqa_fuser.files.read import load
from gqa_fuser.lift.model import lift_model
from gqa_fuser.probe.evaluate import Evaluator

WITH_FUSED_OPERATORS = [
    "dynamo-llama-opset23",
    "genai-gemma2",
    "genai-llama",
    "genai08-llama-mha-fp32-cuda",
    "torchscript-gpt2-ortattention",
]


def expanded(source):
    evaluator = Evaluator(derive(load(source)))
    return evaluator, expand(evaluator)


def spelled_nodes(index):
    return [leaf.proto for leaf in index.nodes() if leaf.original is not leaf]


def assert_standard(index):
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = index.model.proto.ir_version, {"": index.model.opset}
    assert len(spelled_nodes(index)) > 20
    for node in spelled_nodes(index):
        assert node.domain == "" and onnx.defs.has(node.op_type)
        onnx.checker.check_node(node, context)


@pytest.mark.parametrize("name", WITH_FUSED_OPERATORS)
def test_the_spelling_is_standard_and_computes_the_same(name, tmp_path):
    evaluator, found = expanded(fixture(name))
    index = evaluator.facts.index
    assert not found.unreadable
    assert_standard(index)
    model = index.model.whole()
    kept = {node.output[0]: node for node in model.graph.node}
    nodes = [leaf.proto if leaf.origin else kept[leaf.proto.output[0]] for leaf in index.main.leaves()]
    graph = model.graph
    plain = helper.make_graph(nodes, "plain", graph.input, graph.output, graph.initializer)
    onnx.save(helper.make_model(plain, opset_imports=model.opset_import, ir_version=model.ir_version), tmp_path / "m")
    assert not any(node.op_type.endswith(("Attention", "RotaryEmbedding")) for node in nodes)
    found = verdicts(name, tmp_path / "m")
    assert {"single", "long", "batch", "right-padded"} <= having("ok", found) and found["chunked"] in ("ok", "n/a")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-gpt_oss", Options(padding="right")),
        ("optimum-qwen3", Options(target="webgpu", ort_version="1.31", padding="right")),
    ],
    ids=["sinks", "norms"],
)
def test_our_own_nodes_are_spelled_in_standard_ones_too(name, options):
    evaluator, found = expanded(gqa_fuser.fuse(fixture(name), options=options).model)
    assert len(found.grouped) == 2
    assert_standard(evaluator.facts.index)


def everything_about(facts):
    index = facts.index
    tensors = [tensor for scope in index.main.walk() for tensor in scope.tensors.values()]
    return (
        index.model.proto.SerializeToString(),
        set(index.names),
        [(node, node.op, node.inputs, node.outputs, node.proto.SerializeToString()) for node in index.nodes()],
        [(tensor, tensor.producer, list(tensor.consumers), facts[tensor], facts.reads(tensor)) for tensor in tensors],
    )


@pytest.mark.parametrize("name", [*WITH_FUSED_OPERATORS, "optimum116-llama-merged", "torchscript-llama-functions"])
def test_lifting_changes_nothing(name):
    evaluator, found = expanded(fixture(name))
    before = everything_about(evaluator.facts)
    first = lift_model(evaluator, found, lambda *_: None)
    assert everything_about(evaluator.facts) == before
    assert first and first == lift_model(evaluator, found, lambda *_: None)
