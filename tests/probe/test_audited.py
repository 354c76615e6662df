"""No recogniser can run a cut without an audit, and the audits hold against small numbers that add up."""

import ast

import numpy as np
import pytest
from support import ROOT
from support.expression import RESULT, decoder_around

from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.probe import audited
from gqa_fuser.probe.evaluate import Evaluator

UNAUDITED = {"cut", "unaudited_cut", "cut_out", "Cut", "Audit", "run_in_place", "small_session", "to_model"}


def unaudited_calls(source):
    calls = [ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    return [call for call in calls if call.split(".")[-1] in UNAUDITED or call.endswith("evaluator.run")]


def test_no_recogniser_evaluates_an_unaudited_cut():
    assert len(unaudited_calls("self._evaluator.run(context.evaluator.cut(scope, outputs), step)")) == 2
    package = ROOT / "gqa_fuser"
    files = [*package.glob("lift/*.py"), *package.glob("decompositions/*.py")]
    assert len(files) > 20
    assert {file.name: calls for file in files if (calls := unaudited_calls(file.read_text()))} == {}


def proof(audit, expression):
    evaluator = Evaluator(derive(load(decoder_around(expression)), optimistic=False))
    main = evaluator.facts.index.main
    free = [main.tensors[name] for name in ("t0_0", "past_key_values.0.key")]
    return audited.Probe(evaluator, getattr(audited, audit), main, [main.tensors[RESULT]], free).proof


def shifted(text, times):
    for _ in range(times):
        text = f"Slice(Pad({text}, [0, 1, 0, 0]), [0], vector(total), [1])"
    return text


SUM = "ReduceSum(mask, [1])"
COUNTED = "CumSum(mask, 1)"
ALL_KEYS = "Expand(True, vector(new, total))"
NEW_TOKENS = "Unsqueeze(Range(0, new, 1), [1])"
# An audit, what it passes, a near miss, and why that is refused.
CASES = [
    ("UNIFORM", "x * 2.0", "x * Unsqueeze(float(positions), [2])", "the input 'position_ids'"),
    ("UNIFORM", "Gather(x, [1, 0], axis=2)", "Gather(x, [1, 0], axis=1)", "picks elements"),
    ("CONSTANT", "Expand(2.0, vector(new))", "Expand(float(total / 5000 * 10), vector(new))", "on the length"),
    ("MASK", "q - k > 100", "new - k > 100", "fixed bound"),
    ("MASK", f"{NEW_TOKENS} + past - k > 100", f"{NEW_TOKENS} - k > 100", "fixed bound"),
    ("MASK", f"Trilu({ALL_KEYS}, past - 100)", f"Trilu({ALL_KEYS}, new - 100)", "bound at 100"),
    ("MASK", shifted("mask", 1), shifted("mask", 20), "further than probes reach"),
    ("POINTWISE", f"Min({COUNTED} - 3, 0)", f"Min({COUNTED}{' - 3' * 9}, 0)", "switches"),
    ("POINTWISE", f"Min(float({COUNTED}), 1.0)", f"Min(float({COUNTED}){' / 3.0' * 6}, 1.0)", "switches"),
    ("POINTWISE", "Slice(positions, [0], [END], [1])", "Slice(positions, [0], [4096], [1])", "further than"),
    ("LENGTHS", f"int32({SUM} - 1)", f"int32(float16({SUM}))", "cannot hold every length"),
    ("LENGTHS", f"Max({SUM} - 1, 0)", f"int64(Min(float({SUM}), 4096.5))", "probes do not reach"),
    ("LENGTHS", f"{SUM} - 1", f"{SUM} + {SUM}{' / 3' * 8}", "probes do not reach"),
]


@pytest.mark.parametrize(("audit", "proven", "near_miss", "reason"), CASES, ids=range(len(CASES)))
def test_an_audit_tells_a_near_miss(audit, proven, near_miss, reason):
    proof(audit, proven)
    with pytest.raises(Refuse, match=reason):
        proof(audit, near_miss)


WHERE = "Unsqueeze(float(positions), [2])"
ANGLES = f"({WHERE} * [1.0, 0.1, 1.0, 0.1])"
TABLE = "np.tile(np.arange({}.0).reshape(-1, 2), 2)"
HALVES = [
    (f"Cos({ANGLES})", True),
    (f"Tile({WHERE} * [1.0, 0.1], [1, 1, 2])", True),
    (f"Where(ReduceMax(positions) > 4096, {ANGLES}, {ANGLES} * 0.5)", True),
    (f"MatMul({WHERE}, [[1.0, 0.1, 1.0, 0.1]])", True),
    (f"Cos({WHERE} * [1.0, 0.1, -1.0, -0.1])", True),
    (f"Gather({TABLE.format(64)}, positions)", True),
    (f"Gather({TABLE.format(8192)}, positions)", True),
    (f"Sin({WHERE} * [1.0, 0.1, -1.0, -0.1])", False),
    (f"Cos({WHERE} * [1.0, 0.1, 1.0000001, 0.1])", False),
    (f"Min({ANGLES}, [1e9, 1e9, 50000.5, 1e9])", False),
    (f"Where({WHERE} > [1e9, 1e9, 7e4, 1e9], 0.0, {ANGLES})", False),
    (f"CumSum({ANGLES}, 2)", False),
    (f"Gather({TABLE.format(8192)} + np.eye(4096, 4, -4000), positions)", False),
]


@pytest.mark.parametrize(("expression", "alike"), HALVES, ids=range(len(HALVES)))
def test_halves_have_equal_labels_only_if_they_are_computed_alike(expression, alike):
    (labels,) = proof("CHANNELS", expression).values()
    assert np.array_equal(*labels.reshape(2, 2)) == alike
