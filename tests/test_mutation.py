"""One seeded edit to a fixture ends in a refusal, a clear error, or a model that is exact within its restrictions.

GQA_FUSER_MUTATIONS=START:STOP runs that range of seeds in place of the usual ones.
"""

import os
import random

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper
from support import MANIFEST, all_nodes, fixture, gqa_nodes, having
from support.decoder import Decoder, open_session, script
from support.fuzz.breaks import code_raised
from support.judge import SCENARIOS, judge

import gqa_fuser

NAMES = [
    "optimum-llama",
    "optimum-mistral",
    "optimum-gemma2",
    "optimum-gptj",
    "optimum-gpt_neo",
    "optimum-gpt_oss",
    "optimum-bloom",
    "optimum-qwen3",
    "optimum116-llama-merged",
    "optimum1x-gpt_bigcode",
    "dynamo-gemma2",
    "dynamo-llama-opset23",
    "dynamo-phi3-longrope",
    "genai-gemma2",
    "genai08-llama-mha-fp32-cuda",
    "hf-llama",
    "torchscript-gpt2-ortattention",
    "torchscript-llama-functions",
    "torchscript-llama-int32",
]
FORMS = [gqa_fuser.Options(), gqa_fuser.Options(), gqa_fuser.Options(padding="right")]
LANDMARKS = ("Softmax", "Attention", "RotaryEmbedding", "Cos", "Sin", "Neg", "Trilu", "Where", "Range", "And")
# Edits that only padded batches show, or that stress the rewrite: a scrambling Transpose, a Softmax over another axis,
# a cache in the wrong order, an unmasked branch, a mask that reads the present's shape, operands that seldom fit,
# a token that sees nothing, keys that are themselves an output.
HARD = [105, 238, 397, 544, 797, 426, 289, 877, 367, 1087, 1224, 1262]
SEEDS = [*range(57), *HARD]
if "GQA_FUSER_MUTATIONS" in os.environ:
    SEEDS = range(*map(int, os.environ["GQA_FUSER_MUTATIONS"].split(":")))


class Mutator:
    """Each mutation edits the model and says what it did, or returns None if the node does not lend itself to it."""

    def __init__(self, model, chance):
        self.model, self.random = model, chance
        self.nodes = [node for holder in (model.graph, *model.functions) for node in all_nodes(holder)]
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.constants |= {node.output[0]: node.attribute[0].t for node in self.nodes if node.op_type == "Constant"}

    def mutate(self):
        kinds = [self.drop, self.swap, self.rewire, self.constant, self.attribute, self.shape]
        (kind,) = self.random.choices(kinds, [3, 2, 1, 5, 3, 1])
        while True:
            node = self.pick()
            if node.op_type != "Constant" and (done := kind(node)):
                return f"{node.op_type} '{node.name}': {done}"

    def pick(self):
        """Mostly a node a few steps before a landmark of attention, its mask or rotary."""
        if self.random.random() < 0.15:
            return self.random.choice(self.nodes)
        node = self.random.choice([each for each in self.nodes if each.op_type.endswith(LANDMARKS)])
        for _ in range(self.random.randrange(8)):
            before = [self.producers[n] for n in node.input if n in self.producers and n not in self.constants]
            node = self.random.choice(before or [node])
        return node

    def drop(self, node):
        if not node.input:
            return None
        if self.random.random() < 0.1:
            del node.output[:]
            return "its outputs are gone"
        source = self.random.choice(node.input)
        node.CopyFrom(onnx.helper.make_node("Identity", [source], node.output[:1], node.name))
        return f"stands for a node that was replaced by its input '{source}'"

    def swap(self, node):
        if len(set(node.input)) < 2:
            return None
        a, b = self.random.sample(range(len(node.input)), 2)
        node.input[a], node.input[b] = node.input[b], node.input[a]
        return f"inputs {a} and {b} swapped"

    def rewire(self, node):
        """Read what another node of the same kind reads, such as another layer's."""
        slot = self.random.randrange(len(node.input) or 1)
        others = {name for each in self.nodes if each.op_type == node.op_type for name in each.input[slot : slot + 1]}
        if not node.input or not (others := sorted(others - {node.input[slot]})):
            return None
        node.input[slot] = self.random.choice(others)
        return f"input {slot} is now '{node.input[slot]}'"

    def constant(self, node):
        tensors = [self.constants[name] for name in node.input if name in self.constants]
        tensors += [each.t for each in node.attribute if each.HasField("t")]
        tensors = [tensor for tensor in tensors if tensor.data_type and 0 not in tensor.dims]
        if not tensors:
            return None
        tensor = self.random.choice(tensors)
        values = numpy_helper.to_array(tensor).copy()
        place = self.random.randrange(values.size)
        old = values.flat[place].item()
        with np.errstate(over="ignore"):
            values.flat[place] = np.array(not old if values.dtype == bool else self.other(old)).astype(values.dtype)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        return f"element {place} of '{tensor.name}' from {old} to {values.flat[place]}"

    def attribute(self, node):
        numeric = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS)
        candidates = [each for each in node.attribute if each.type in numeric]
        if not candidates:
            return None
        attribute = self.random.choice(candidates)
        if self.random.random() < 0.15:
            node.attribute.remove(attribute)
            return f"{attribute.name} removed"
        if attribute.type == AttributeProto.INTS:
            attribute.ints[:] = self.random.sample(list(attribute.ints), len(attribute.ints))
        elif attribute.type == AttributeProto.INT:
            attribute.i = self.other(attribute.i)
        else:
            attribute.f = self.other(attribute.f)
        return f"{attribute.name} = {onnx.helper.get_attribute_value(attribute)}"

    def shape(self, _):
        graph = self.model.graph
        value = self.random.choice(self.random.choice([graph.input, graph.output, graph.value_info or graph.input]))
        dims = value.type.tensor_type.shape.dim
        if not dims:
            return None
        axis, size = self.random.randrange(len(dims)), self.random.choice([None, 0, 1, 3, 12, 2**40, "other", "a + b"])
        if size is None:
            del dims[axis]
        else:
            setattr(dims[axis], "dim_param" if isinstance(size, str) else "dim_value", size)
        return f"(unused) axis {axis} of '{value.name}' declared as {size}"

    def other(self, value):
        if isinstance(value, float):
            return self.random.choice([value * 2 + 1, value / 2, -value, value + 0.25, 0.0, -3.0])
        nearby = {value + 1, value - 1, value * 2, -value, 0, 1, 2, -1, 20} - {value}
        return self.random.choice(sorted(each for each in nearby if abs(each) < 2**63))


def runs(path, head_dim):
    """Whether onnxruntime gets finite logits from a short prompt."""
    try:
        decoder = Decoder(open_session(path), head_dim)
        decoder.reset(1)
        return np.isfinite(decoder.run(script(np.ones((1, 3), np.int64), [])[0])).all()
    except Exception:
        return False


def error_of(path, head_dim, scenario):
    """What a model that cannot run the scenario says."""
    decoder = Decoder(open_session(path), head_dim)
    steps = SCENARIOS[scenario] if decoder.pasts else SCENARIOS[scenario][:1]
    with pytest.raises(Exception) as raised:
        decoder.play(steps, capacity=64 if scenario == "shared-buffer" else 0)
    return str(raised.value)


def check(name, original, options=None):
    """Fuse a variant of the fixture `name`, and compare the result with that variant."""
    fused, head_dim = original.with_name("fused.onnx"), MANIFEST[name]["head_dim"]
    try:
        report = gqa_fuser.fuse(original, fused, options).report
    except (gqa_fuser.InputError, gqa_fuser.UsageError) as error:
        print(f"{type(error).__name__}: {error}")
        assert not fused.exists()
        assert not (isinstance(error, gqa_fuser.InputError) and runs(original, head_dim))
        return
    print([layer.refusal.code if layer.refusal else layer.status for layer in report.layers])
    if report.output is None:
        assert not report.ok and not fused.exists()
    elif runs(original, head_dim):
        found = judge(original, fused, head_dim)
        if not report.shared_buffer:
            del found["shared-buffer"]
        if gqa_nodes(onnx.load(original)):  # the model builder's nodes are themselves wrong for these
            del found["left-padded"], found["gap-in-prompt"]
        print({scenario: verdict for scenario, (verdict, _) in found.items() if verdict != "ok"})
        assert not {scenario: error for scenario, (verdict, error) in found.items() if verdict == "WRONG"}
        listed = {restriction.code for restriction in report.restrictions}
        for scenario in having("refused", {scenario: verdict for scenario, (verdict, _) in found.items()}):
            message = error_of(fused, head_dim, scenario)
            assert code_raised(message) in listed, f"{scenario}: {message}"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mutated_model_is_never_fused_wrongly(seed, tmp_path):
    name, options, chance = NAMES[seed % len(NAMES)], FORMS[seed % len(FORMS)], random.Random(seed)
    original = tmp_path / "original.onnx"
    # Half of all edits break the model. Only one that still runs can come out wrong, so most seeds look for one.
    for _ in range(1 if seed % 5 == 0 else 20):
        model = onnx.load(fixture(name))
        edit = Mutator(model, chance).mutate()
        original.write_bytes(model.SerializeToString())
        if runs(original, MANIFEST[name]["head_dim"]):
            break
    print(name, f"padding={options.padding}", edit)
    check(name, original, options)
