"""What is written for CUDA, held against the kernels that it registers. Nothing here runs on that provider."""

import pytest
from support import fixture
from support.cuda_kernels import ON_HOST, TYPES
from support.genai import NO_END

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load

EXPORT = fixture("optimum-llama-fp16")


def placed(path):
    """Our nodes that have no kernel, and the tensors that are copied to the host.

    As onnxruntime has it, a node runs on the host if all that it reads is there: constants, and what Shape gives.
    """
    facts = derive(load(path))
    on_device = set(facts.index.main.inputs)
    missing, copied = [], set()
    for node in facts.index.main.nodes:
        operator = node.proto.op_type
        if operator == "Shape" or on_device.isdisjoint(node.reads):
            continue
        host_inputs = (0,) if operator == "ConstantOfShape" else ON_HOST.get(operator, ())
        copied |= on_device & {node.input(position) for position in host_inputs}
        on_device |= set(node.outputs)
        is_ours = node.label.startswith("gqa") and operator != "ConstantOfShape"
        if is_ours and facts[node.required(operator == "Where")].dtype not in TYPES[operator]:
            missing.append(node.label)
    return missing, copied - {None}


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({}, 1),
        ({"padding": "right", "ort_version": "1.32"}, 1),
        ({"do_rotary": False}, 1),
        ({"layout": "genai", "eos_token_id": NO_END}, 1),
        ({"guard": False}, 0),
        ({"graph_capture": True}, 0),
        ({"graph_capture": True, "do_rotary": False}, 0),
    ],
)
def test_every_node_has_a_kernel_and_one_copy_serves_all_guards(options, copies, tmp_path):
    options = Options(target="cuda", last_token_logits=True, verify=False, **options)
    missing, copied = placed(gqa_fuser.fuse(EXPORT, tmp_path / "out", options).report.output)
    assert not missing and len(copied) == copies


def test_the_count_sees_a_copy_for_each_guard_that_is_written_for_the_cpu(tmp_path):
    _, copied = placed(gqa_fuser.fuse(EXPORT, tmp_path / "out", Options(padding="right", verify=False)).report.output)
    assert len(copied) == 4
