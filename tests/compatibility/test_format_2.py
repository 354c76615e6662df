"""Models with record format 2, which had no caller. 8d31b4b fused them from `synthetic.build`, with 32 positions."""

import onnx
import pytest
from support import FIXTURES
from support.callers import LEFT, Loop, assert_same
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options

FOLDER = FIXTURES / "released/8d31b4b"
ORIGINALS = {"any": Variant(), "portable": Variant(), "window-1.23": Variant(window=5)}


def evicting(model):
    loop = Loop(model)
    loop.step(LEFT, 8)
    return loop.step([[1, 1, 1, 1, 1, 0, 1, 1, 1], [*LEFT[1], 1]], 1)


@pytest.mark.parametrize("name", ORIGINALS)
def test_it_is_read_back_to_its_original(name):
    path, original = FOLDER / f"synthetic-{name}.onnx", build(ORIGINALS[name])
    assert '"format": 2' in onnx.load(path).metadata_props[-1].value
    assert gqa_fuser.verify(original, path).ok == (name != "window-1.23")
    for result in (gqa_fuser.fuse(path), gqa_fuser.unfuse(path)):
        assert result.report.ok and all(each.enforced for each in result.report.restrictions)
        assert_same(evicting(result.model), evicting(original))


def test_fusing_it_again_gives_it_the_guards_and_the_cache_for_any_caller():
    again = gqa_fuser.fuse(FOLDER / "synthetic-portable.onnx", options=Options(target="portable")).model
    assert_same(evicting(again), evicting(build()))
    with pytest.raises(Exception, match=r"\[spare_slots\]"):
        Loop(again).start(1, 6).step([[1]], 1)
