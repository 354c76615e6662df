"""Generated attention, in generated spellings: ordinary variants fuse exactly, and twisted ones exactly or not at all.

GQA_FUSER_VARIANTS=START:STOP runs that range of seeds in place of the usual ones.
"""

import os
from dataclasses import replace

import pytest
from support import having
from support.judge import judge
from support.synthetic import TWISTS, build, draw, save

import gqa_fuser
from gqa_fuser import Options

SEEDS = range(*map(int, os.environ.get("GQA_FUSER_VARIANTS", "0:46").split(":")))
FORMS = [Options(), Options(padding="right"), Options(target="portable"), Options(ort_version="1.32", packed_qkv=False)]
# The judge cannot feed a further input, and half precision is beyond its tolerance in any form.
JUDGED = [twist for twist in TWISTS if twist not in ("mask_input", "half_scores")]


def fuse_and_judge(variant, spelling, options, folder):
    original, fused = save(build(variant, spelling), folder), folder / "fused.onnx"
    # Without the built-in verification, so that recognition alone has to be right.
    report = gqa_fuser.fuse(original, fused, replace(options, verify=False)).report
    print(variant, spelling, options, *(layer.refusal or layer.attention for layer in report.layers), sep="\n")
    if report.output is None:
        return report, {}
    found = judge(original, fused, variant.size, far=(variant.twist or "").startswith("far"))
    if not report.shared_buffer:
        del found["shared-buffer"]
    return report, {scenario: verdict for scenario, (verdict, _) in found.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_ordinary_attention_is_read_and_fused_exactly(seed, tmp_path):
    (variant, spelling), options = draw(seed), FORMS[seed % len(FORMS)]
    if options.target == "portable":
        variant = replace(variant, window=None, softcap=None, sinks=False)
    report, found = fuse_and_judge(variant, spelling, options, tmp_path)
    assert report.ok and len(report.layers) == variant.layers
    for a in (layer.attention for layer in report.layers):
        assert (a.heads, a.kv_heads, a.head_size) == (variant.heads, variant.kv_heads, variant.size)
        assert (a.rotary, a.window, a.sinks, a.mask) == (
            variant.rotary,
            variant.window,
            variant.sinks,
            "causal+padding",
        )
        assert (a.scale, a.softcap) == pytest.approx((variant.scale or variant.size**-0.5, variant.softcap))
    assert not having("WRONG", found) and not having("n/a", found)
    assert {"single", "chunked", "long", "batch"} <= having("ok", found)
    assert report.shared_buffer == (options.target is None) and found.get("shared-buffer", "ok") == "ok"
    if report.layers[0].form.padding == "any":
        assert having("refused", found) == (set() if options.ort_version else {"batch-chunked"})


@pytest.mark.parametrize("seed", SEEDS)
def test_twisted_attention_is_exact_or_left_alone(seed, tmp_path):
    (variant, spelling), twist = draw(10_000 + seed), JUDGED[seed % len(JUDGED)]
    layers = 2 if twist in ("shared_kv", "ignores_padding") else variant.layers
    variant = replace(variant, twist=twist, layers=layers, rotary=variant.rotary or "half", window=None)
    report, found = fuse_and_judge(variant, spelling, FORMS[seed // len(JUDGED) % 2], tmp_path)
    assert len(report.layers) == variant.layers
    assert not having("WRONG", found)
    assert found["single"] == "ok" if report.fused else all(layer.refusal for layer in report.layers)
