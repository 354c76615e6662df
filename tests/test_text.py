"""A summary is short, leaves out nothing that the user has to know, and is what `print(report)` gives."""

import re
from dataclasses import replace

import pytest
from support import ROOT, fixture, folder_fixture
from typer.testing import CliRunner

import gqa_fuser
from gqa_fuser import Options, cli
from gqa_fuser.lower.restrictions import RESTRICTIONS
from gqa_fuser.options import Group, declared_options
from gqa_fuser.report import BenchReport, Restriction, Timing
from gqa_fuser.text import fuse_details
from gqa_fuser.text.restrictions import BREAKING_INPUTS

LLAMA = fixture("optimum-llama")
CAPTURED = {"target": "cuda", "graph_capture": True, "precision": "int4"}


def printed(*words):
    return CliRunner().invoke(cli.app, list(map(str, words))).stdout


def flat(text):
    return " ".join(str(text).split())


def assert_short(report):
    lines = str(report).splitlines()
    assert len(lines) <= 10 + 2 * (len(report.graphs) - 1), str(report)
    assert max(map(len, lines)) <= 80


@pytest.fixture(scope="module")
def plain():
    return gqa_fuser.fuse(LLAMA).report


@pytest.fixture(scope="module")
def bench():
    """The output is twice as fast on a prompt. In decoding it is 1.5 to 3 times as fast, and 4 times in one buffer."""
    before = [Timing("in", "growing", past, new, 12.0, 3.0, 12.0) for past, new in ((0, 128), (128, 1), (512, 1))]
    after = [replace(each, model="out", median_ms=ms) for each, ms in zip(before, (6.0, 8.0, 4.0), strict=True)]
    shared = replace(after[-1], cache="shared", median_ms=3.0)
    return BenchReport("CPUExecutionProvider", "1.32", {"in": 1.0, "out": 1.0}, (*before, *after, shared))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimum-mistral", {**CAPTURED, "last_token_logits": True}),
        ("optimum-mistral", {**CAPTURED, "kv_cache": "int8", "ort_version": "1.32"}),
        ("optimum-llama", {"target": "dml", "guard": False, "verify": False}),
        ("optimum-mistral", {"layout": "genai", "window_cache": True, "last_token_logits": True, "precision": "fp16"}),
        ("optimum1x-llama", {"target": "cuda", "precision": "fp16", "skip_padding": True}),
    ],
)
def test_many_options_fit_ten_lines_and_nothing_needed_is_dropped(name, options, bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = replace(gqa_fuser.fuse(fixture(name), "out", Options(**options)).report, bench=bench)
    assert report.ok and report.warnings
    assert_short(report)
    text = flat(report)
    assert all(warning in text for warning in report.warnings)
    assert f"onnxruntime {report.oldest_onnxruntime}" in text and "Speed-up" in text
    assert f"{report.loss.divergence:.2g}" in text if report.loss else "NO (--no-verify)" in text
    _, _, unchecked = text.partition("Not checked")
    details = flat("\n".join(fuse_details(report)))
    for rule in (each for each in report.restrictions if each.code not in report.kept_by_consumer):
        assert rule.message in details
        assert rule.enforced or any(each in unchecked for each in (rule.message, BREAKING_INPUTS[rule.code], rule.code))


def test_warnings_are_whole_even_if_they_need_more_lines(plain):
    warnings = tuple(f"This is warning {number}, which takes most of a line to say nothing." for number in range(12))
    assert all(f"Warning: {warning}" in str(replace(plain, warnings=warnings)).splitlines() for warning in warnings)


def test_an_unchecked_rule_is_spelled_out_if_there_is_room(plain):
    rule = Restriction("cache_history", "the cache must come from this model", enforced=False)
    assert rule.message in flat(replace(plain, restrictions=(rule,)))


def test_a_model_that_was_not_compared_says_why(plain):
    reason = "the whole model was NOT compared: it draws random numbers"
    assert reason in flat(replace(plain, scenarios=(), verification=reason)) and "NOT" not in str(plain)


def test_the_speed_up_is_one_remark(plain, bench):
    text = flat(replace(plain, bench=bench))
    assert "Speed-up: prompt 2.0x, decode 1.5-3.0x, decode in a shared buffer 4.0x." in text


def test_every_restriction_has_words():
    pages = [(ROOT / "docs" / name).read_text() for name in ("forms.md", "unfuse.md")]
    tables = re.findall(r"\| Code \| (?:The model needs|It raises without) .*?\n\n", "".join(pages), re.DOTALL)
    documented = set(re.findall(r"^\| `(\w+)` \|", "".join(tables), re.MULTILINE))
    assert set(BREAKING_INPUTS) >= documented > {each.code for each in RESTRICTIONS}


def test_a_folder_takes_a_line_for_each_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = folder_fixture("optimum-whisper")
    report = gqa_fuser.fuse(source, "out", Options(verify=False)).report
    for each in (report, gqa_fuser.inspect(source), gqa_fuser.unfuse("out", "standard", verify=False).report):
        assert_short(each)
        assert all(f"  {graph.name}: " in str(each) for graph in each.graphs)


def test_an_encoder_is_called_one(plain):
    bert = fixture("optimum-bert")
    assert "0 of 2 attention layers of this encoder" in str(gqa_fuser.inspect(bert))
    assert "2 of 2 attention layers of this encoder" in str(gqa_fuser.inspect(bert, Options(ort_version="1.30")))
    assert "encoder" not in str(plain) + str(gqa_fuser.inspect(fixture("optimum-llama-nopast")))


def test_print_gives_what_the_command_prints(tmp_path, monkeypatch, bench):
    monkeypatch.chdir(tmp_path)
    runs = {
        ("fuse", LLAMA, "-o", "a.onnx", "--force", "--no-verify"): lambda: (
            gqa_fuser.fuse(LLAMA, "a.onnx", Options(verify=False)).report
        ),
        ("inspect", LLAMA): lambda: gqa_fuser.inspect(LLAMA),
        ("unfuse", "a.onnx", "-o", "b.onnx", "--force", "--no-verify"): lambda: (
            gqa_fuser.unfuse("a.onnx", "b.onnx", verify=False).report
        ),
        ("verify", LLAMA, LLAMA): lambda: gqa_fuser.verify(LLAMA, LLAMA),
        ("dims", LLAMA): lambda: gqa_fuser.dims(LLAMA).report,
        ("targets",): gqa_fuser.targets,
    }
    for words, run in runs.items():
        report = run()
        assert printed(*words) == f"{report}\n" and str(report) != repr(report)
    assert str(bench).startswith("Workload")


def test_help_starts_with_a_few_everyday_options():
    _, *parts = re.split(r"^(\S.*):\n", printed("fuse", "--help"), flags=re.MULTILINE)
    groups = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(groups) == ["Arguments", *Group]
    assert all(option.flag in groups[option.about.group] for option in declared_options())
    everyday = re.findall(r"^  (?:-\w, )?(--[\w-]+)", groups[Group.EVERYDAY], re.MULTILINE)
    assert everyday[:2] == ["--output", "--target"] and len(everyday) < 8
