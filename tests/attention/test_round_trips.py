"""Whatever `fuse` wrote can be retargeted and unfused, and the result agrees with the export.

The cases are a seeded pairwise matrix of exports and options. GQA_FUSER_ALL_PAIRS=1 pairs every factor with every
other, which takes about half an hour. Any other number is another seed for that sweep.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from support.decoder import open_session
from support.matrix import pairwise
from support.recent import RECENT
from support.round_trips import export, play, verdicts
from support.standard import assert_standard

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.pipeline import require_consistent

SWEEP = int(os.environ.get("GQA_FUSER_ALL_PAIRS", "0"))
PLAIN = ["optimum-llama", "optimum-mistral", "optimum-gptj", "optimum-gpt_oss", "optimum-qwen3", "optimum-gemma2"]
GROWING = [*PLAIN, "dynamo-gemma4", "optimum-bloom", "optimum-deepseek_v3", "optimum116-llama-merged"]
NOT_CAUSAL = ["dynamo-llama-mask4d", "dynamo-qwen3-mask4d-opset23", "hf-llama-static", "hf-paligemma-prefill"]
FEATURES = {
    "plain": {},
    "last-token": {"last_token_logits": True},
    "skip-padding": {"skip_padding": True},
    "rotary-outside": {"do_rotary": False},
    "shared-buffer": {"shared_buffer": True},
    "window-cache": {"window_cache": True},
    "capture": {"graph_capture": True},
    "int8-cache": {"kv_cache": "int8"},
    "int4-cache": {"kv_cache": "int4"},
}
FORMS = {
    "target": ["cpu", "webgpu", "portable"],
    "padding": [None, "any", "compact", "right"],
    "ort_version": [None, "1.26", "1.32"],
    "layout": [None, "genai", "transformers.js"],
}
FACTORS = {
    "export": list(dict.fromkeys([*GROWING, *RECENT])),
    "feature": list(FEATURES),
    **FORMS,
    **{f"next_{name}": values for name, values in FORMS.items()},
}

# Where retargeting may differ from fusing the export. Each restriction that may be added, with the restriction of the
# first form that causes it, and the reason.
LASTING = {
    "max_positions": ("max_positions", "a rotary table has replaced the export's angles, and has no rows past its end"),
    "binary_mask": ("binary_mask", "under graph capture the lengths are the mask's sum, so it could only hold 0 and 1"),
    "new_padding": ("counted_mask", "zeros at the end of a row were spare room, so they cannot now mean padded tokens"),
    "cache_lengths": ("window_buffer", "the caches were declared with different lengths, so a guard compares them"),
    "no_padding": ("no_padding", "the export's mask is gone, and other layers read what it gave the padded tokens"),
}


def options_of(case, prefix=""):
    forms = {name: case[prefix + name] for name in FORMS}
    common = {"pad_values": True, "verify": bool(prefix)} | (
        {"eos_token_id": [2]} if forms["layout"] == "genai" else {}
    )
    if not prefix:
        return Options(**forms, **common, **FEATURES[case["feature"]])
    # A second run keeps these three unless it is told otherwise, and it always keeps the last token.
    undone = {"window_cache": False, "graph_capture": False, "kv_cache": "float"}
    return Options(**forms, **common, **undone, last_token_logits=case["feature"] == "last-token")


def is_valid(case):
    """False if the options conflict, or if the export is known not to take the first ones."""
    name, feature = case["export"], case["feature"]
    try:
        require_consistent(options_of(case))
        require_consistent(options_of(case, "next_"))
    except UsageError:
        return False
    is_newest = (case["target"], case["ort_version"]) == ("cpu", "1.32")
    is_for_the_web = case["layout"] == "transformers.js"
    needs = [
        name not in NOT_CAUSAL or is_newest,
        name in PLAIN or not (case["layout"] or case["next_layout"]),
        name in PLAIN or feature not in ("capture", "int4-cache"),
        name in GROWING or feature in ("plain", "rotary-outside") or (name, feature) in ALSO,
        name in ("optimum-mistral", "optimum-gemma2") or feature != "window-cache",
        case["target"] == "cpu" or (name, feature) != ("optimum-mistral", "capture"),
        case["target"] == "cpu" or not any(kind in name for kind in ("static", "scatter")),
        case["target"] != "portable" or name in ("optimum-llama", "optimum-gptj", "optimum-qwen3", "dynamo-lfm2"),
        feature != "shared-buffer" or name not in ("optimum-deepseek_v3", "optimum116-llama-merged"),
        "cache" not in feature or name in (*PLAIN, "optimum-bloom"),
        name not in ("optimum-gemma2", "optimum-gpt_oss") or (case["target"] == "cpu" and not is_for_the_web),
    ]
    return all(needs)


ALSO = {
    ("dynamo-deepseek_v3", "last-token"),
    ("dynamo-lfm2", "last-token"),
    ("dynamo-gemma3-image", "last-token"),
    ("dynamo-mimo_v2_flash", "last-token"),
    ("hf-jamba", "last-token"),
    ("dynamo-deepseek_v3", "skip-padding"),
    ("dynamo-mimo_v2_flash", "skip-padding"),
}
PAIRED = list(FACTORS) if SWEEP else ["feature", "padding", "layout"]
CASES = list(pairwise(FACTORS, PAIRED, is_valid, seed=SWEEP))


def label(case):
    return "-".join(str(value or "_") for value in case.values())


def fused(source, folder, options):
    """The report, or the reason why nothing was written."""
    try:
        report = gqa_fuser.fuse(source, folder, options).report
    except UsageError as error:
        return str(error)
    return (
        report
        if report.output and any(layer.form for layer in report.layers)
        else str([layer.refusal for layer in report.layers if layer.refusal][:1])
    )


@pytest.fixture(scope="module", params=CASES, ids=label)
def written(request, tmp_path_factory):
    case = request.param
    report = fused(export(case["export"]), tmp_path_factory.mktemp("first") / "model", options_of(case))
    if isinstance(report, str):
        (pytest.skip if SWEEP else pytest.fail)(f"the export does not take these options: {report}")
    return case, report


def codes(report):
    return {each.code for each in report.restrictions}


def differences(one, other):
    """The fields in which the forms of the same layer differ."""
    pairs = [(vars(a.form), vars(b.form)) for a, b in zip(one.layers, other.layers, strict=True) if a.form]
    return {field for a, b in pairs for field in a if a[field] != b[field]}


def test_retargeting_gives_what_fusing_the_export_gives(written, tmp_path):
    case, first = written
    name, options = case["export"], options_of(case, "next_")
    if not all(layer.form.causal for layer in first.layers if layer.form) and options.ort_version is None:
        options = replace(options, ort_version="1.30")  # a second run would keep the release that the first needed
    source = Path(first.output)
    if case["layout"] == "genai" != options.layout:  # with its config, the folder would be written for genai again
        copy = shutil.copytree(source.parent, tmp_path / "first", ignore=lambda *_: ["genai_config.json"])
        source = copy / source.name
    direct = fused(export(name), tmp_path / "direct", replace(options, verify=False))
    again = fused(source, tmp_path / "again", options)
    if isinstance(direct, str):
        assert isinstance(again, str), direct
        return
    assert not isinstance(again, str), again
    assert [bool(layer.form) for layer in again.layers] == [bool(layer.form) for layer in direct.layers]
    lasting = {code for code, (cause, _) in LASTING.items() if cause in codes(first)} & (codes(again) - codes(direct))
    assert codes(again) - lasting == codes(direct)
    if "no_padding" not in lasting:
        assert differences(again, direct) <= codes(first) & {"max_positions"}
    found = verdicts(name, again.output)
    if set(found.values()) != {"ok"}:
        allowed = verdicts(name, direct.output)
        differing = {scenario for scenario, verdict in found.items() if verdict not in ("ok", allowed[scenario])}
        assert not differing or ("no_padding" in lasting and {found[each] for each in differing} == {"refused"})


def test_unfusing_gives_standard_operators_that_agree_with_the_export(written, tmp_path):
    case, first = written
    name, path = case["export"], tmp_path / "unfused.onnx"
    report = gqa_fuser.unfuse(first.output, path).report
    assert report.ok and report.verified, report.left
    assert_standard(onnx.load(path))
    if options_of(case).kv_cache:  # it keeps the quantized cache, where a tie may be rounded either way
        session = open_session(first.output)
        references = {scenario: play(name, session, scenario) for scenario in ("single", "batch")}
        assert set(verdicts(name, path, references, tolerance=2e-2, quantile=0.75).values()) == {"ok"}
        return
    found = verdicts(name, path)
    if "one_token" in codes(first):  # the export has no causal mask for several tokens after a past, and the result has
        del found["chunked"]
    assert found["single"] == "ok" and "WRONG" not in found.values()
    refused = {scenario for scenario, verdict in found.items() if verdict == "refused"}
    assert not refused or codes(report) & {"no_padding", "causal_bias"}, refused
