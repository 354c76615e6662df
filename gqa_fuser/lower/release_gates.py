"""Keep a finished model from running where it would be wrong: in another release, or on DirectML with a growing cache.

Verification runs on the installed CPU provider, which these could stop. So they are added after it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, helper

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.callers import Caller
from gqa_fuser.emit.guards import ViolationCounts
from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.emit.shims import Shims
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.fusion import NAMESPACE, Fusion
from gqa_fuser.graph.index import Index, Node, Scope
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MS
from gqa_fuser.graph.weights import numpy_type
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.lower.declared_presents import with_declared_presents
from gqa_fuser.runtime.fused_nodes import gqa_nodes
from gqa_fuser.runtime.gqa import WINDOW_INCLUDES_SELF, Gqa, most_inputs
from gqa_fuser.runtime.releases import Version, enforceable, oldest_loader, parse_version

# For each release, an attribute of the operator that all before it reject, with the value that changes nothing.
_ATTRIBUTES: dict[Version, tuple[str, float | bytes]] = {
    (1, 23): ("qk_output", 0),
    (1, 25): ("k_quant_type", b"NONE"),
    (1, 28): ("qk_norm_epsilon", 1e-6),
    (1, 29): ("sliding_window_cache", 0),
    (1, 30): ("causal", 1),
    (1, 32): ("q_norm_epsilon", 1e-6),
}
_IR_SINCE_1_24 = 12  # that release changed the window and added nothing to the operator
_DOMAIN = NAMESPACE
_PROBE = "WindowIncludesSelf"
_PROBE_SIZE = 16  # of its one head


class ReleaseGatesPass(Pass):
    def run(self) -> Decoder:
        model = _with_runtime_guards(self.decoder.facts, self.settings.caller)
        return self.decoder.rewritten_as(with_declared_presents(model, self.decoder.facts))


def _with_runtime_guards(facts: Facts, caller: Caller) -> Model:
    own = facts.fusion
    assert own
    enforced = {each.code: each for each in own.restrictions if each.enforced}
    shims = Shims(facts, "runtime")
    for scope, layers in layers_by_scope(facts).items():
        inputs = shims.inputs(scope)
        counts = []
        if "release" in enforced:
            counts.append((enforced["release"], _window_includes_self(inputs, layers[0])))
        if "growing_cache" in enforced:
            counts.append((enforced["growing_cache"], _growing_cache(inputs, layers[0])))
        if counts:
            shims.guard(layers, counts)
    model = shims.finish(own)
    if "release" in enforced and not any(map(_is_probe, model.proto.functions)):
        model = _with_probe(model.copy(), _type_of(facts))
    if own.oldest_onnxruntime is None:
        return model
    # A consumer that pins its releases has to load the model in each.
    oldest = min(parse_version(each) for each in (own.oldest_onnxruntime, *(pin for _, pin in caller.devices)))
    return _rejected_before(model, enforceable(oldest), list(facts.fused.layers))


def layers_by_scope(facts: Facts) -> dict[Scope, list[Node]]:
    layers: dict[Scope, list[Node]] = {}
    for node in gqa_nodes(facts.index):
        layers.setdefault(node.scope, []).append(node)
    return layers


def _type_of(facts: Facts) -> int:
    """The data type of the fused layers, for which the provider is known to have a kernel."""
    query = Gqa.read(next(iter(facts.fused.layers))).query
    assert query
    return facts[query].dtype


def _growing_cache(inputs: StepInputs, node: Node) -> str:
    """Count a violation if the cache is shorter than the mask, except in a first prompt without padding."""
    b = inputs.b
    counts = ViolationCounts(inputs)
    grows = inputs.ones(b.op("Less", inputs.axis(Gqa.read(node).past_key, 2), inputs.width))
    return counts.both(grows, counts.either(counts.has_past(), counts.zeros()))


def _window_includes_self(inputs: StepInputs, node: Node) -> str:
    """A count that is 1 in a release whose window includes the token itself, and 0 in any other.

    It reads the layer's lengths, so that no optimizer can fold it to a constant.
    """
    b = inputs.b
    zero = b.op("Mul", b.op("ReduceSum", b.cast(Gqa.read(node).seqlens_k, TensorProto.INT64), keepdims=0), 0)
    return b.op(f"{_DOMAIN}.{_PROBE}", zero)


def _with_probe(model: Model, dtype: int) -> Model:
    """Add a function that tests the release: it attends with a window of 1 over two tokens with values 1 and 0.

    The second token then gets 0 if the window includes the token itself, and a half if it does not.
    """
    opsets = [each for each in model.proto.opset_import if each.domain in ("", "ai.onnx", MS.rstrip("."))]
    b = Builder(next(each.version for each in opsets if each.domain != MS.rstrip(".")), {"zero", "found"}, _PROBE)
    zeros = b.argument(np.zeros((1, 2, _PROBE_SIZE), numpy_type(dtype)))
    values = b.argument(np.repeat([[[1], [0]]], _PROBE_SIZE, axis=2).astype(numpy_type(dtype)))
    empty = b.argument(np.zeros((1, 1, 0, _PROBE_SIZE), numpy_type(dtype)))
    gqa = Gqa(
        query=zeros,
        key=zeros,
        value=values,
        past_key=empty,
        past_value=empty,
        seqlens_k=b.cast(b.op("Add", "zero", [1]), TensorProto.INT32),
        total_sequence_length=b.number(2, TensorProto.INT32),
        num_heads=1,
        kv_num_heads=1,
        local_window_size=1,
    )
    context = b.name("context")
    gqa.write(b, [context, b.name("present"), b.name("present")])
    second = b.cast(b.op("Gather", b.op("Reshape", context, [-1]), _PROBE_SIZE), TensorProto.FLOAT)
    b.node("Where", [b.op("Less", second, b.number(0.25, TensorProto.FLOAT)), 1, 0], ["found"])
    model.proto.functions.append(helper.make_function(_DOMAIN, _PROBE, ["zero"], ["found"], b.finish(), opsets))
    model.proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return _with_ir(model, 8)  # the first IR version with functions


def _rejected_before(model: Model, oldest: Version, layers: Sequence[Node]) -> Model:
    """The model, with something that every release before `oldest` rejects at load, unless it has that already."""
    major, minor = oldest
    loader = oldest_loader(model.proto.ir_version, model.opset)
    has_new_input = any(len(node.inputs) > most_inputs((major, minor - 1)) for node in layers)
    if not layers or has_new_input or loader is None or loader >= oldest:
        return model
    model = model.copy()
    if oldest == WINDOW_INCLUDES_SELF:
        return _with_ir(model, _IR_SINCE_1_24)
    if oldest in _ATTRIBUTES:
        name, value = _ATTRIBUTES[oldest]
        for node in _operators(model):
            if all(each.name != name for each in node.attribute):
                own = _epsilon(node) if name == "q_norm_epsilon" else value
                node.attribute.append(helper.make_attribute(name, own))
    return model


def _epsilon(node: NodeProto) -> float:
    return float(next((each.f for each in node.attribute if each.name == "qk_norm_epsilon"), 1e-6))


def _with_ir(model: Model, version: int) -> Model:
    """Raises the IR version of a copy in place, and notes the earlier one."""
    before = model.proto.ir_version
    if before >= version:
        return model
    model.proto.ir_version = version
    return model.annotated(ir_version=(model.fusion and model.fusion.ir_version) or before)


def _operators(model: Model) -> Iterator[NodeProto]:
    return (node.proto for node in gqa_nodes(Index(model)))


def without_runtime_guards(model: Model) -> Model:
    """Remove the release gates from a model whose shims are gone, so that it can be written for any release."""
    fusion = model.fusion or Fusion()
    original_ir = fusion.ir_version
    is_ours = fusion.caller is not None
    has_probe = any(map(_is_probe, model.proto.functions))
    if not is_ours or not (original_ir or has_probe or any(map(_idle_attributes, _operators(model)))):
        return model
    model = model.copy()
    proto = model.proto
    for node in _operators(model):
        for attribute in _idle_attributes(node):
            node.attribute.remove(attribute)
    if all(node.proto.domain != _DOMAIN for scope in Index(model).main.walk() for node in scope.nodes):
        for function in list(filter(_is_probe, proto.functions)):
            proto.functions.remove(function)
        for opset in [each for each in proto.opset_import if each.domain == _DOMAIN]:
            proto.opset_import.remove(opset)
    if original_ir:
        proto.ir_version = original_ir
    return model.annotated(ir_version=None)


def _is_probe(function: FunctionProto) -> bool:
    return (function.domain, function.name) == (_DOMAIN, _PROBE)


def _idle_attributes(node: NodeProto) -> list[AttributeProto]:
    idle = [helper.make_attribute(name, value) for name, value in _ATTRIBUTES.values()]
    idle.append(helper.make_attribute("q_norm_epsilon", _epsilon(node)))
    return [each for each in node.attribute if each in idle]
