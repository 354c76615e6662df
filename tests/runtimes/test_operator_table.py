"""The operator table against the runtimes that it was generated from, and what is looked up in it."""

import importlib

import pytest
from onnx import TensorProto
from support import ROOT, cuda
from support.remote_session import RemoteError
from support.runtimes import cpu_runtime

from gqa_fuser import Options
from gqa_fuser.callers import TRANSFORMERS_JS
from gqa_fuser.runtime.kernel import Kernel, find_target, kernel_for
from gqa_fuser.runtime.releases import RELEASES, parse_version
from gqa_fuser.runtime.session import INSTALLED

FLOAT, HALF, BFLOAT = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    """Each of the generator's probes, with its file."""
    folder = tmp_path_factory.mktemp("probes")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        found = importlib.import_module("tools.operator_table.probes").all_probes()
    for probe in found:
        (folder / probe.name).write_bytes(probe.model())
    return [(probe, folder / probe.name) for probe in found]


def disagreements(probes, kernel, open_session):
    """The probes that the table says will run and that do not, or the reverse."""
    for probe, path in probes:
        (place,) = kernel.placements(probe.use)
        try:
            open_session(path).run(None, {})
            runs = True
        except RemoteError:
            runs = False
        # Of a node that is replaced by others, the table knows only what those can be expected to take.
        is_replaced = place.provider is None and probe.use.dtype != FLOAT and runs
        if runs != (not place.faults) and not is_replaced:
            yield probe.name


@pytest.mark.parametrize("release", [None, "1.20", "1.23", "1.28"])
def test_the_table_says_which_nodes_the_cpu_provider_runs(release, probes):
    version = parse_version(release) if release else min(INSTALLED, RELEASES[-1])
    runtime = cpu_runtime(release)
    found = disagreements(probes, Kernel(find_target("cpu"), version), lambda path: runtime.open(path, folds=False))
    assert list(found) == []


@pytest.mark.parametrize("release", [cuda.FIRST_WITHOUT_CUDNN, cuda.NEWEST])
def test_the_table_says_which_nodes_the_cuda_provider_runs_without_cudnn(release, probes):
    kernel = Kernel(find_target("cuda"), parse_version(release))
    assert list(disagreements(probes, kernel, lambda path: cuda.open_session(path, release, folds=False))) == []


@pytest.mark.parametrize(
    ("target", "op", "dtype", "attributes", "runs"),
    [
        ("cpu", "ScatterElements", HALF, {"reduction": "add"}, False),
        ("cpu", "ScatterElements", HALF, {"reduction": "none"}, True),
        ("cpu", "ScatterElements", FLOAT, {"reduction": "add"}, True),
        ("cuda", "ScatterElements", HALF, {"reduction": "add"}, True),
        ("dml", "ScatterElements", HALF, {"reduction": "add"}, False),  # which leaves opset 18's to the CPU
        ("cuda", "Less", BFLOAT, {}, False),
        ("cuda", "Less", HALF, {}, True),
        ("cuda", "Asinh", HALF, {}, True),  # on the CPU, between casts
        ("cuda", "Asinh", BFLOAT, {}, False),
        ("cpu", "com.microsoft.NoSuchOperator", FLOAT, {}, False),
    ],
)
def test_a_node_runs_if_the_provider_or_its_fallback_computes_it(target, op, dtype, attributes, runs):
    assert Kernel(find_target(target), None).runs(op, dtype, 18, attributes) is runs


def test_the_limits_of_blocks():
    cpu, nvidia, webgpu, dml = (Kernel(find_target(name), None) for name in ("cpu", "cuda", "webgpu", "dml"))
    assert cpu.block_sizes(4) == nvidia.block_sizes(8) == (*nvidia.block_sizes(4), 256)
    assert cpu.pads_blocks(4, 256, 4) and webgpu.pads_blocks(4, 256, 0) and webgpu.pads_blocks(4, 128, 4)
    assert not webgpu.pads_blocks(4, 256, 4) and not dml.pads_blocks(4, 32, 0)


def test_a_browser_has_fewer_kernels_than_the_cpu_provider():
    for target in ("cpu", "webgpu", "portable"):
        kernel = kernel_for(Options(target=target), TRANSFORMERS_JS)
        assert kernel.runs("Gather", FLOAT, 18) and not kernel.runs("com.microsoft.GatherBlockQuantized", FLOAT, 18)
        assert Kernel(find_target(target), None).runs("com.microsoft.GatherBlockQuantized", FLOAT, 18)
