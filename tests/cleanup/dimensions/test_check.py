"""The dims pass finds false declarations, repairs them, and renames sizes."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from support import MANIFEST, all_nodes, command, fixture
from support.decoder import Decoder, open_session, script

import gqa_fuser
from gqa_fuser import Options, UsageError

B, S, P = "batch_size", "sequence_length", "past_sequence_length"
T = f"{P} + {S}"
UNRUN = {"optimum-bert", "optimum-llama-nopast", "optimum-whisper", "torchscript-llama-bf16"}


def shapes(model):
    values = (*model.graph.input, *model.graph.output)
    return {v.name: [dim.dim_param or dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}


def declare(model, wanted, axis, size):
    """Give that axis of each input and output whose name has `wanted` in it."""
    for value in (*model.graph.input, *model.graph.output):
        if wanted in value.name:
            dim = value.type.tensor_type.shape.dim[axis]
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    return model


def load(name):
    return onnx.load(fixture(name))


def false(result):
    return [finding for finding in result.report.findings if finding.severity == "false"]


def test_a_true_export_is_clean():
    assert gqa_fuser.dims(fixture("optimum-llama")).report.findings == ()
    assert command("dims", fixture("optimum-llama")).returncode == 0


def test_past_plus_one(tmp_path):
    result = gqa_fuser.dims(fixture("optimum1x-llama"))
    assert {(f.axis, f.declared, f.actual, len(f.tensors)) for f in false(result)} == {
        (1, f"{P} + 1", T, 1),
        (2, f"{P} + 1", T, 4),
    }
    assert all(finding.example[S] != 1 for finding in false(result))
    assert shapes(result.model)["present.1.key"] == [B, 2, T, 16]
    done = command("dims", fixture("optimum1x-llama"))
    assert done.returncode == 3 and "present.0.key and 3 more, axis 2" in done.stdout
    assert command("dims", fixture("optimum1x-llama"), "-o", tmp_path / "out").returncode == 0
    assert command("dims", tmp_path / "out").returncode == 0


def test_past_plus_one_is_true_for_one_new_token():
    model = load("optimum1x-llama")
    del model.graph.value_info[:]
    for name in ("input_ids", "position_ids", "logits"):
        declare(model, name, 1, 1)
    assert gqa_fuser.dims(model).report.ok


@pytest.mark.parametrize("name", ["dynamo-llama-anon", "hf-llama"])
def test_generated_names_become_names_by_role(name):
    result = gqa_fuser.dims(gqa_fuser.fuse(fixture(name), options=Options(dims=False)).model)  # guards equal lengths
    assert result.report.ok and {finding.severity for finding in result.report.findings} == {"note"}
    assert list(shapes(result.model).values()) == [
        *([B, S], [B, T], [B, S]),
        *[[B, 2, P, 16]] * 4,
        [B, S, 128],
        *[[B, 2, T, 16]] * 4,
    ]


def test_a_named_head_size_becomes_an_integer():
    assert shapes(load("genai-llama"))["past_key_values.0.key"][3] == "kv_cache_dim"
    repaired = shapes(gqa_fuser.dims(fixture("genai-llama")).model)
    assert repaired["past_key_values.0.key"] == [B, 2, P, 16]
    assert repaired["present.0.key"] == [B, 2, "total_sequence_length", 16]


def test_a_head_size_of_hidden_over_heads():
    model = declare(declare(load("optimum-qwen3"), "past_key_values", 3, 20), "present", 3, 20)
    result = gqa_fuser.dims(model)
    assert {finding.message for finding in false(result)} == {"declared as 20, but it is 32"}
    assert shapes(result.model) == shapes(load("optimum-qwen3"))
    assert shapes(gqa_fuser.fuse(model).model) == shapes(load("optimum-qwen3"))


def test_one_name_for_two_sizes():
    result = gqa_fuser.dims(declare(load("optimum-llama"), "attention_mask", 1, S))
    (finding,) = false(result)
    assert (finding.tensors, finding.axis, finding.actual) == (("attention_mask",), 1, T)
    assert "already stands for" in finding.message


def test_stale_value_info():
    model = load("optimum-llama")
    scores = next(node.output[0] for node in model.graph.node if node.op_type == "Softmax")
    stale = {scores: [B, 4, S, S], "gone": [1]}
    model.graph.value_info.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in stale.items())
    result = gqa_fuser.dims(model)
    assert [(finding.tensors, finding.axis) for finding in false(result)] == [((scores,), 3)]
    left = {value.name: value.type.tensor_type.shape.dim for value in result.model.graph.value_info}
    assert "gone" not in left and left[scores][3].dim_param == T


@pytest.mark.parametrize(
    ("declared", "is_true"),
    [
        (f"{S} + {P}", True),
        (f"(2*{S} + 2*{P})//2", True),
        (f"max({T}, {T})", True),
        (f"{P} + 2 * {S} - {S}", True),
        (f"{P} * {S}", False),
        (f"{T} + 1", False),
        (f"min({T}, 4096)", False),
        (f"{P} + {B}", False),
    ],
)
def test_any_expression_is_checked_algebraically(declared, is_true):
    assert gqa_fuser.dims(declare(load("optimum-llama"), "present", 2, declared)).report.ok == is_true


def test_what_cannot_be_derived_is_unknown():
    model = load("optimum-llama")
    model.graph.node.append(helper.make_node("NonZero", ["input_ids"], ["where"]))
    model.graph.output.append(helper.make_tensor_value_info("where", TensorProto.INT64, [2, "count"]))
    result = gqa_fuser.dims(model)
    assert [(f.severity, f.tensors, f.actual) for f in result.report.findings] == [("unknown", ("where",), None)]
    assert result.report.ok and shapes(result.model)["where"] == [2, "count"]


def test_a_rename_reaches_expressions_subgraphs_and_value_info():
    model = onnx.shape_inference.infer_shapes(load("optimum116-llama-merged"))
    renamed = gqa_fuser.dims(model, rename={P: "cached", B: "N"}).model
    assert shapes(renamed)["present.0.key"] == ["N", 2, f"cached + {S}", 16]
    graphs = [renamed.graph, *(a.g for node in all_nodes(renamed.graph) for a in node.attribute if a.HasField("g"))]
    inner = [value for graph in graphs[1:] for value in (*graph.output, *graph.value_info)]
    names = {dim.dim_param for value in (*inner, *renamed.graph.value_info) for dim in value.type.tensor_type.shape.dim}
    assert f"cached + {S}" in names and not any(P in name or B in name for name in names)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({P: S}, "two different sizes"),
        ({P: "x", S: "x"}, "two different sizes"),
        ({"nothing": "x"}, "no dimension named 'nothing'"),
        ({B: "a + b"}, "cannot stand in an expression"),
    ],
)
def test_a_bad_rename_is_refused(rename, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        gqa_fuser.dims(fixture("optimum-llama"), tmp_path / "out.onnx", rename=rename)
    assert not list(tmp_path.iterdir())


def test_two_names_can_change_places():
    assert shapes(gqa_fuser.dims(fixture("optimum-llama"), rename={B: S, S: B}).model)["input_ids"] == [S, B]


@pytest.mark.parametrize("name", sorted(set(MANIFEST) - UNRUN))
def test_a_repaired_model_declares_the_shapes_that_it_has(name, tmp_path, capfd):
    declared = shapes(gqa_fuser.dims(fixture(name), path := tmp_path / "repaired.onnx").model)
    assert gqa_fuser.dims(path).report.ok
    options = ort.SessionOptions()
    options.log_severity_level = 2
    before = Decoder(open_session(fixture(name)), MANIFEST[name]["head_dim"])
    after = Decoder(ort.InferenceSession(path, options))
    for batch, prompt in ((1, 5), (3, 7))[: 1 if "batch1" in name else 2]:
        before.reset(batch)
        after.reset(batch)
        for step in script(np.ones((batch, prompt), np.int64), [1, 1]):
            new, total = step.tokens.shape[1], step.mask.shape[1]
            feeds, names = after.feeds(step), [output.name for output in after.session.get_outputs()]
            arrays = feeds | dict(zip(names, after.session.run(names, feeds), strict=True))
            sizes = {B: batch, S: new, P: total - new, T: total, f"{S} + {P}": total, "total_sequence_length": total}
            for tensor, array in arrays.items():
                assert list(array.shape) == [sizes.get(dim, dim) for dim in declared[tensor]], tensor
            np.testing.assert_allclose(after.run(step), before.run(step), atol=2e-2 if "fp16" in name else 1e-4)
    assert "shape" not in capfd.readouterr().err.lower()
