"""Caches that are a buffer of one window."""

import numpy as np
import onnx
import pytest
from support import attributes, fixture, gqa_nodes
from support.decoder import Decoder, open_session, script
from support.judge import LEFT, unpadded_logits
from support.synthetic import Variant, build

import gqa_fuser
from gqa_fuser import Options, UsageError

BUILT = fixture("interfaces/windowed-cache")
LONG = script(np.ones((1, 12), np.int64), [1] * 20 + [11, 1])


class Windowed(Decoder):
    """Each cache of a node with sliding_window_cache has `slots` from the start."""

    def __init__(self, path, slots):
        super().__init__(open_session(path), head_dim=16)
        nodes = [node for node in gqa_nodes(onnx.load(path)) if attributes(node).get("sliding_window_cache")]
        self.windows = [name for node in nodes for name in node.input[3:5]]
        self.slots = slots

    def reset(self, batch, capacity=0):
        super().reset(batch, capacity)
        for name in self.windows:
            self.cache[name] = np.zeros((batch, self.cache[name].shape[1], self.slots, 16), np.float32)


def windowed(path):
    return [bool(attributes(node).get("sliding_window_cache")) for node in gqa_nodes(onnx.load(path))]


@pytest.mark.parametrize(
    ("name", "padding", "layers"),
    [
        ("dynamo-gemma2", "any", [True, False]),
        ("dynamo-gemma2", "right", [True, False]),
        ("optimum-mistral", "any", [True] * 2),
    ],
)
def test_sliding_layers_keep_one_window(name, padding, layers, tmp_path):
    options = Options(window_cache=True, padding=padding)
    report = gqa_fuser.fuse(fixture(name), path := tmp_path / "fused.onnx", options).report
    assert windowed(path) == layers and report.oldest_onnxruntime == ("1.30" if padding == "any" else "1.29")
    assert f"in {sum(layers)} of 2 layers, save" in report.passes[0].summary[0]
    assert {each.code: each.enforced for each in report.restrictions}["window_buffer"] is False
    original = Decoder(open_session(fixture(name)))
    for steps in (LONG, script(LEFT, [1] * 12))[: 1 + (padding == "any")]:
        for slots, capacity in ((8, 0), (13, 64)):
            got = unpadded_logits(Windowed(path, slots), steps, capacity)
            assert np.allclose(got, unpadded_logits(original, steps), atol=1e-3)
    assert {layer.status for layer in gqa_fuser.inspect(path, Options(padding=padding)).layers} == {"kept"}
    assert gqa_fuser.verify(fixture(name), path).ok


@pytest.mark.parametrize("keeps", [None, False])
def test_the_builders_is_kept_unless_asked_otherwise(keeps, tmp_path):
    report = gqa_fuser.fuse(BUILT, path := tmp_path / "fused.onnx", Options(window_cache=keeps)).report
    assert report.ok and windowed(path) == [keeps is None, False]
    want = unpadded_logits(Windowed(BUILT, 24), LONG)
    assert np.allclose(unpadded_logits(Windowed(path, 24), LONG), want, atol=1e-3)


def test_a_target_without_it_says_how_to_get_full_caches():
    options = {"target": "portable"}
    with pytest.raises(UsageError, match="--window-cache cannot be used"):
        gqa_fuser.inspect(BUILT, Options(window_cache=True, **options))
    (layer, _) = gqa_fuser.inspect(BUILT, Options(ort_version="1.28")).layers
    assert "--no-window-cache" in layer.refusal.found
    assert gqa_fuser.fuse(BUILT, options=Options(ort_version="1.28", window_cache=False)).report.ok


def test_it_needs_every_layer_fused():
    with pytest.raises(UsageError, match="needs every layer fused"):
        gqa_fuser.fuse(build(Variant(layers=2, window=4, twist="tiled_heads")), options=Options(window_cache=True))


def test_a_cache_that_other_layers_borrow_keeps_every_token():
    report = gqa_fuser.inspect(build(Variant(layers=2, window=4, twist="shared_kv")), Options(window_cache=True))
    assert report.ok and not any(layer.form.window_cache for layer in report.layers)
    assert "keeps every token" in report.layers[0].notes[0]
