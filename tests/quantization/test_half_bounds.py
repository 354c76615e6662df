"""The bounds that half precision relies on where no real sample is at hand."""

import numpy as np
import onnx
import pytest
from support import fixture
from support.decoder import Decoder, open_session, script
from support.overflowing import with_a_silent_neuron

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from gqa_fuser.quantization.half_bounds import Bounds, Reach

MODELS = ["optimum-llama", "optimum-bert", "optimum-gemma2", "optimum-gpt_oss", "optimum-phi", "optimum-llama-q4"]


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_no_value_passes_its_bound_and_the_logits_have_one(name, is_fused, tmp_path):
    path = fixture(name)
    if is_fused:
        options = Options(verify=False, ort_version="1.30" if "bert" in name else None)
        gqa_fuser.fuse(path, path := tmp_path / "fused.onnx", options)
    facts = derive(load(path))
    bounds = Bounds(facts)
    results = [tensor for node in facts.index.main.nodes for tensor in node.outputs if tensor and facts.is_data(tensor)]
    results = [tensor for tensor in results if facts[tensor].dtype == onnx.TensorProto.FLOAT]
    session = open_session(path)
    step = script(np.ones((3, 20), np.int64), [])[0]
    if "bert" in name:
        feeds = {"input_ids": step.tokens, "attention_mask": step.mask, "token_type_ids": 0 * step.mask}
    else:
        decoder = Decoder(session)
        decoder.reset(3)
        feeds = decoder.feeds(step)
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in results if not tensor.is_output)
    values = open_session(model.SerializeToString()).run([tensor.name for tensor in results], feeds)
    passed = [
        each.name for each, own in zip(results, values, strict=True) if (np.abs(own) > 1.001 * bounds[each].peaks).any()
    ]
    assert not passed
    assert np.abs(values[results.index(facts.signature.logits)]).max() > bounds[facts.signature.logits].peak / 50


def test_the_reach_finds_one_neuron_and_not_the_sum_of_all(tmp_path):
    def largest(kind, path):
        facts = derive(load(path))
        return kind(facts)[facts.index.main.tensors["/model/layers.0/mlp/down_proj/MatMul_output_0"]].peak

    plain = fixture("optimum-llama")
    assert largest(Reach, plain) < largest(Bounds, plain) / 5
    assert largest(Reach, plain) < 2000 and largest(Reach, with_a_silent_neuron(plain, tmp_path / "loud.onnx")) > 65504
