"""Generated decoders are fused exactly, or raise as their report says. benchmarks/fuzz.py runs many more."""

import functools
from dataclasses import replace

import pytest
from onnx import helper
from support import gqa_nodes, synthetic
from support.fuzz import trial
from support.fuzz.case import ODDITIES, READINGS, Case, draw, draw_decoder
from support.fuzz.later import HARMLESS, MIXING
from support.fuzz.model import build

import gqa_fuser

SEEDS = (*range(120), 1533, 1624, 6628, 6794, 8320)
ONCE_FAILED = (425, 1608, 1821, 3000, 6282, 6557, 7277, 8365)
PLAIN = Case(0, synthetic.Variant(), synthetic.Spelling(), later=(), oddities=frozenset(), options={"verify": False})
RIGHT = replace(PLAIN, options={"padding": "right", "verify": False})


@functools.cache
def outcome_of(seed):
    return trial.run(draw_decoder(seed) if seed in ONCE_FAILED else draw(seed))


@pytest.mark.xdist_group("fuzzing")
@pytest.mark.parametrize("seed", [*SEEDS, *ONCE_FAILED])
def test_a_generated_decoder_is_exact_or_fails_as_listed(seed):
    assert not outcome_of(seed).failures, f"{draw(seed)}. Run benchmarks/fuzz.py --show {seed}"


@pytest.mark.xdist_group("fuzzing")
def test_most_cases_are_fused_and_most_feeds_compared():
    outcomes = [outcome_of(seed) for seed in SEEDS]
    statuses = [outcome_of(seed).status for seed in SEEDS if draw(seed).may_fuse]
    assert len(statuses) > 40 and statuses.count("fused") >= trial.LEAST_SHARE_OF_OPEN * len(statuses)
    kinds = [verdict.kind for outcome in outcomes for verdict in outcome.verdicts]
    assert kinds.count("exact") > len(kinds) / 2


def test_the_original_runs_with_every_later_node_and_oddity():
    """Or else that kind of case would be refused, and pass for the wrong reason."""
    cases = [replace(PLAIN, later=((0, name),)) for name in MIXING | HARMLESS]
    cases += [replace(PLAIN, oddities=frozenset([name])) for _, group in ODDITIES for name in group]
    windowed = replace(PLAIN.variant, window=5)
    cases += [replace(PLAIN, variant=windowed, oddities=frozenset([name])) for name in READINGS]
    _, report = fused(PLAIN)
    report = replace(report, restrictions=(), shared_buffer=False)
    for case in cases:
        model, interface = build(case)
        kinds = [verdict.kind for verdict in trial.judge(case, interface, model, model, report)]
        assert kinds[0] == "exact", case
        assert set(kinds) <= {"exact", "not accepted"}, case


def fused(case, **options):
    model, _ = build(case)
    result = gqa_fuser.fuse(model, options=gqa_fuser.Options(**case.options, **options))
    return result.model, result.report


def verdicts(case, model, report):
    """The kind and code of the verdicts on the plain, the oddly padded and the right-padded feed."""
    original, interface = build(case)
    found = trial.judge(case, interface, original, model, report)
    return [f"{verdict.kind} {verdict.code}".strip() for verdict in found[:3]]


def test_the_judge_passes_a_listed_guard():
    model, report = fused(RIGHT)
    assert verdicts(RIGHT, model, report) == ["exact", "raised right_padding", "exact"]


def test_the_judge_catches_another_scale():
    model, report = fused(PLAIN)
    assert verdicts(PLAIN, model, report) == ["exact"] * 3
    (node,) = gqa_nodes(model)
    kept = [attribute for attribute in node.attribute if attribute.name != "scale"]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute("scale", 1.02 * PLAIN.variant.size**-0.5)])
    assert verdicts(PLAIN, model, report) == ["silent error"] * 3


@pytest.mark.parametrize("name", ["present.0.value", "extra_2"])
def test_the_judge_catches_an_output_besides_the_logits(name):
    case = replace(PLAIN, later=((0, "hidden_output"),))
    model, report = fused(case)
    for node in model.graph.node:
        node.output[:] = ["right" if output == name else output for output in node.output]
    model.graph.node.append(helper.make_node("Neg", ["right"], [name]))
    original, interface = build(case)
    plain, *_ = trial.judge(case, interface, original, model, report)
    assert plain.kind == "silent error"
    assert f"step 0, {name} is off" in plain.detail


def test_the_judge_catches_a_removed_guard():
    _, promised = fused(RIGHT)
    model, admitted = fused(RIGHT, guard=False)
    assert verdicts(RIGHT, model, promised)[:2] == ["exact", "silent error"]
    assert verdicts(RIGHT, model, admitted) == ["exact", "unchecked right_padding", "exact"]


def test_the_judge_excuses_nothing_under_default_settings():
    portable = replace(PLAIN, options={"target": "portable", "verify": False})
    model, admitted = fused(portable, shared_buffer=True)
    original, interface = build(portable)
    kinds = {verdict.kind for verdict in trial.judge(portable, interface, original, model, admitted)}
    assert "silent error" in kinds and "unchecked" not in kinds


def test_the_judge_catches_an_unlisted_raise():
    model, report = fused(RIGHT)
    others = tuple(each for each in report.restrictions if each.code != "right_padding")
    assert verdicts(RIGHT, model, replace(report, restrictions=others)) == ["exact", "unlisted raise", "exact"]


def test_the_judge_catches_a_guard_that_the_feed_does_not_break():
    model, report = fused(RIGHT)
    for node in model.graph.node:
        node.name = node.name.replace("[right_padding]", "[mask_width]")
    assert verdicts(RIGHT, model, report) == ["exact", "needless raise", "exact"]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (gqa_fuser.VerificationError("Verification failed"), "crash"),
        (KeyError("x"), "crash"),
        (gqa_fuser.UsageError("--padding any needs a bias"), "needless refusal"),
    ],
)
def test_the_judge_catches_an_error_in_fusing(error, kind, monkeypatch):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(gqa_fuser, "fuse", fail)
    assert [verdict.kind for verdict in trial.run(PLAIN).failures] == [kind]


def test_the_judge_catches_a_refused_ordinary_decoder(monkeypatch):
    twisted = replace(PLAIN, variant=replace(PLAIN.variant, twist="relu_scores"))
    assert not trial.run(twisted).failures
    monkeypatch.setattr(trial, "build", lambda case: build(twisted))
    assert [verdict.kind for verdict in trial.run(PLAIN).failures] == ["needless refusal"]


def test_a_layer_is_left_if_it_does_not_run_on_a_guess_for_its_unknown_inputs():
    unsized = draw_decoder(9517)
    assert trial.run(replace(unsized, oddities=unsized.oddities - {"anonymous_dims"})).status == "fused"
    outcome = trial.run(unsized)
    assert outcome.status == "refused" and "of sizes that cannot be derived" in outcome.refusals[0]
