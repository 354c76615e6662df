"""A call raises the cycle collector's threshold, and leaves it as it found it."""

import gc

import pytest
from support import fixture

import gqa_fuser


@pytest.fixture(autouse=True)
def _restored():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("given", "during"), [(123, 50_000), (0, 0), (10**6, 10**6)])
def test_the_threshold_is_raised_only_during_a_call(given, during):
    gc.set_threshold(given, 7)
    seen = set()
    gqa_fuser.inspect(fixture("optimum-llama"), progress=lambda *_: seen.add(gc.get_threshold()[0]))
    assert seen == {during}
    assert gc.get_threshold()[:2] == (given, 7)


def test_the_threshold_is_restored_after_an_error(tmp_path):
    gc.set_threshold(123)
    with pytest.raises(gqa_fuser.InputError):
        gqa_fuser.fuse(tmp_path / "missing.onnx")
    assert gc.get_threshold()[0] == 123
