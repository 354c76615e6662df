"""A declaration changes only if the new one is proven, and the report lists what was written."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import command, fixture
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options


def shapes(model):
    values = (*model.graph.input, *model.graph.output)
    return {v.name: [dim.dim_param or dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}


def declare(model, prefix, axis, size):
    for value in (*model.graph.input, *model.graph.output):
        if value.name.startswith(prefix):
            dim = value.type.tensor_type.shape.dim[axis]
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)


def two_lengths():
    model = build(Variant(layers=2))
    declare(model, "past_key_values.1", 2, "other")
    declare(model, "present.1", 2, "other + sequence_length")
    return model


@pytest.mark.parametrize(
    "rewrite", [gqa_fuser.dims, lambda model: gqa_fuser.fuse(model, options=Options(guard=False))], ids=["dims", "fuse"]
)
def test_lengths_that_are_only_assumed_equal_keep_their_names(rewrite):
    written = shapes(rewrite(two_lengths()).model)
    assert written["past_key_values.0.key"][2] == "past_sequence_length"
    assert written["past_key_values.1.key"][2] == "other"
    assert written["present.1.key"][2] == "other + sequence_length"


def test_values_that_a_product_proves_as_long_as_the_keys_get_their_name():
    result = gqa_fuser.dims(fixture("dynamo-llama-anon"))
    lengths = [shape[2] for shape in shapes(result.model).values() if len(shape) == 4]
    assert set(lengths) == {"past_sequence_length", "past_sequence_length + sequence_length"}


def test_lengths_that_a_guard_makes_equal_get_one_name():
    result = gqa_fuser.fuse(two_lengths())
    assert "cache_lengths" in {each.code for each in result.report.restrictions if each.enforced}
    assert shapes(result.model)["past_key_values.1.key"][2] == "past_sequence_length"


def test_an_input_that_broadcasts_is_not_narrowed_to_a_number():
    model = build()
    declare(model, "input_ids", 1, 1)
    declare(model, "position_ids", 1, "count")
    assert shapes(gqa_fuser.dims(model).model)["position_ids"][1] == "count"


def test_an_input_with_a_default_keeps_its_open_axis():
    model = build()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, np.float32), "extra"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, ["rank"]))
    repaired = gqa_fuser.dims(model).model
    assert shapes(repaired)["extra"] == ["rank"]
    ort.InferenceSession(repaired.SerializeToString())


@pytest.mark.parametrize(("bits", "width"), [("4", "kv_cache_dim"), ("0", 16)])
def test_a_cache_that_the_provider_narrows_keeps_its_open_width(bits, width, tmp_path):
    folder = shutil.copytree(fixture("genai-llama").parent, tmp_path / "in")
    settings = json.loads((folder / "genai_config.json").read_text())
    settings["model"]["decoder"]["session_options"]["provider_options"] = [
        {"webgpu": {"kvCacheQuantizationBits": bits}}
    ]
    (folder / "genai_config.json").write_text(json.dumps(settings))
    repaired = gqa_fuser.dims(folder)
    assert ("kv_cache_dim" in repaired.report.renamed) == (width == 16)
    for result in (repaired, gqa_fuser.fuse(folder, options=Options(target="webgpu"))):
        assert {shape[3] for shape in shapes(result.model).values() if len(shape) == 4} == {width}


def test_a_branch_that_repeats_a_name_is_reported_apart():
    result = gqa_fuser.dims(fixture("optimum-whisper"))
    findings = result.report.findings
    places = [(name, finding.axis) for finding in findings for name in finding.tensors]
    assert len(places) == len(set(places))
    assert ("present.0.encoder.key (in then_branch)", 0) in places
    written = shapes(result.model)
    for finding in findings:
        for name in written.keys() & set(finding.tensors):
            assert str(written[name][finding.axis]) == (finding.actual or finding.declared)


def test_no_dims_leaves_false_declarations(tmp_path):
    source = fixture("optimum1x-llama")
    done = command("fuse", source, "-o", tmp_path / "out.onnx", "--no-dims", "--json")
    assert json.loads(done.stdout)["dims"] == []
    assert shapes(onnx.load(tmp_path / "out.onnx")) == shapes(onnx.load(source))
