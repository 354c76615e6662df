"""The stand-in for CUDA, on graphs whose launches, copies and failures are known."""

import numpy as np
import onnx
import onnx.parser
import pytest
from support import cuda
from support.remote_session import RemoteError

FEEDS = {"x": np.ones((2, 4), np.float32), "size": np.array([2, 4])}
RELEASES = pytest.mark.parametrize("release", [cuda.OLDEST, cuda.NEWEST])


def saved(body, folder):
    text = f'<ir_version: 8, opset_import: ["": 17]> g (float[a, b] x, int64[2] size) => (float[c, d] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return folder / "model.onnx"


def counts(session, times=1):
    session.run_bound(FEEDS, {}, times)
    return session.runtime.call("counts")


@RELEASES
@pytest.mark.parametrize(
    ("body", "launches", "to_host", "to_device"),
    [
        ("t = Sqrt(x) y = Mul(t, x)", 2, 0, 0),
        ("s = Abs(size) y = Reshape(x, s)", 1, 1, 0),
        ("t = Sqrt(x) u = Asinh(t) y = Sqrt(u)", 2, 1, 1),  # only the CPU has Asinh
    ],
)
def test_launches_and_copies_are_counted(body, launches, to_host, to_device, release, tmp_path):
    found = counts(cuda.open_session(saved(body, tmp_path), release))
    assert (found["launches"], found["copies_to_host"], found["copies_to_device"]) == (launches, to_host, to_device)


@RELEASES
def test_a_captured_graph_is_replayed_and_one_with_copies_is_refused(release, tmp_path):
    found = counts(cuda.open_session(saved("y = Sqrt(x)", tmp_path), release, capture=True), times=2)
    assert (found["replays"], found["launches"]) == (1, 0)
    with pytest.raises(RemoteError, match="graph capture"):
        cuda.open_session(saved("t = Sqrt(x) u = Asinh(t) y = Sqrt(u)", tmp_path), release, capture=True)


def test_there_is_no_cudnn(tmp_path):
    with pytest.raises(RemoteError, match="cuDNN"):
        counts(cuda.open_session(saved("y = ReduceMax<axes = [1]>(x)", tmp_path)))
