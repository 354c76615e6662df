"""The audit proves ordinary masks and rotations, and nothing that could change beyond the sizes that are probed."""

import re

import pytest
from support.expression import RESULT, decoder_around

from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.probe.audit import landmarks, mask_distances, require_no_length, require_pointwise, require_uniform
from gqa_fuser.probe.evaluate import Evaluator

FIXED_BOUND = "compares a position with a fixed bound, or with a multiple of another"
UNREACHED = "has an offset or a bound that probes do not reach"
NARROW = "in a type that cannot hold them"

ALL_KEYS = "Expand(True, vector(new, total))"
ROWS = "vector(past, 0), vector(total, total)"  # of a square table, the part for this step
COUNTED = "CumSum(mask, 1)"  # positions that skip padding, from 1


def cut_of(expression, hides=False):
    evaluator = Evaluator(derive(load(decoder_around(expression, hides)), optimistic=False))
    index = evaluator.facts.index
    return evaluator, evaluator.unaudited_cut(index.main, [index.main.tensors[RESULT]])


def distances(expression):
    return mask_distances(*cut_of(expression, hides=True))


def assert_refused(reason, check, argument, code=Code.NO_MATCH):
    with pytest.raises(Refuse, match=re.escape(reason)) as caught:
        check(argument)
    assert caught.value.code is code


PROVEN_MASKS = [
    ("k <= q", set()),
    ("~(k > q)", set()),
    ("q - k + 1 > 0", set()),
    ("float(k) <= float(q)", set()),
    ("int32(q) + -int32(k) >= np.int32(0)", set()),
    ("(k <= q) & (q - k < 3)", set()),
    ("(k <= q) & (q - k < 4)", {4}),
    ("(k <= q) & (k > q - 4096)", {4096}),
    ("(k <= q) & (k * -1 + q < 100)", {100}),
    ("(q - k < 100) | (q - k > 200)", {100, 200}),
    ("(k <= q) & Unsqueeze(bool(mask), [1, 2])", set()),
    ("(k <= q) & bool(Gather(mask, Unsqueeze(k, [0]), axis=1))", set()),
    ("(1.0 - float(Unsqueeze(mask, [1, 2]))) * -1e9 + Where(k <= q, 0.0, -1e9) > -1.0", set()),
    ("(k <= q) | ~ReduceMax(k <= q, [1])", set()),
    ("bool(float16(k <= q))", set()),
    (f"Unsqueeze(Gather({COUNTED}, q, axis=1), [1]) - Unsqueeze({COUNTED}, [1, 2]) < 50", {50}),
    ("Unsqueeze(CumSum(float(mask), 1), [1, 2]) > 0.0", set()),
    (f"Trilu({ALL_KEYS}, past, upper=0)", set()),
    (f"Trilu(Trilu({ALL_KEYS}, past, upper=0), past - 127)", {127}),
    (f"Slice(np.tri(64, dtype=np.bool_), {ROWS})", set()),
    (f"Slice(np.tri(64, dtype=np.bool_) ^ np.tri(64, k=-20, dtype=np.bool_), {ROWS})", {20}),
    ("Slice(np.arange(512), [0], vector(total)) <= q", set()),
]

UNPROVEN_MASKS = [
    ("(k <= q) & Equal(q / 4096, k / 4096)", "applies Div to positions"),
    ("(k <= q) & Equal((q - k) % 2, 0)", "applies Mod to positions"),
    ("k <= Min(q, 4096)", "applies Min to positions"),
    ("k <= Clip(q, 0, 4096)", "applies Clip to positions"),
    ("k <= Where(q < 2, q, 1)", "applies Where to positions"),
    ("(k <= q) | (ReduceMax(q) > 4096)", "applies ReduceMax to positions"),
    ("k * q < 4096", "applies Mul to positions"),
    ("float(k) * 0.001 < 1.0", "applies Mul to positions"),
    ("float(q - k) < 99.5", "applies Less to positions"),
    ("(k <= q) | (k < 4)", FIXED_BOUND),
    ("(k <= q) & (q < 4096)", FIXED_BOUND),
    ("(k <= q) | (total > 4096)", FIXED_BOUND),
    (f"Unsqueeze({COUNTED}, [1, 2]) < 4096", FIXED_BOUND),
    ("k * 4096 >= q", FIXED_BOUND),
    ("k * new >= q", FIXED_BOUND),
    ("k <= q + batch * new", FIXED_BOUND),
    ("k >= total - Min(total, 4096)", FIXED_BOUND),
    ("float16(k) <= float16(q)", NARROW),
    ("bool(k - 4096)", "Cast " + UNREACHED),
    ("Range(4096, total + 4096, 1) > Slice(Range(0, total + 100, 1), [0], vector(total))", "Range " + UNREACHED),
    ("bool(Gather(mask, Unsqueeze(k - 100, [0]), axis=1))", "Gather " + UNREACHED),
    ("Concat(Slice(k, [0], [1], [1]), Slice(k, [1], [END], [1]) + 100, axis=1) <= q", "Concat " + UNREACHED),
    ("Slice(k <= q, [-4096], [END], [1])", "Slice has a bound at 4096"),
    ("Pad(k <= q, [0, -100, 0, 100])", "Pad has a bound at 100"),
    (f"Trilu({ALL_KEYS}, ReduceSum(mask, keepdims=0))", "the parameters of Trilu depend on data"),
    (f"Slice(np.kron(np.eye(2), ones(32, 32)) > 0, {ROWS})", "a table that is not a band"),
    ("Slice(np.arange(512) // 256, [0], vector(total)) <= q", "a table that is not a band"),
    ("bool(Sin(float(k <= q)))", "it uses Sin"),
    ("k <= Unsqueeze(positions, [1, 3])", "depends on the input 'position_ids'"),
    ("Slice(np.arange(512) < 256, [0], vector(total))", "a table that is not a band"),
    ("k + k >= q - 100", FIXED_BOUND),
    ("k - k + q < 100", FIXED_BOUND),
    ("Unsqueeze(CumSum(float16(mask), 1), [1, 2]) > np.float16(0)", NARROW),
    ("Unsqueeze(CumSum(float(mask) * 0.001, 1), [1, 2]) < 1.0", "sums what may be fractions"),
]


@pytest.mark.parametrize(("expression", "expected"), PROVEN_MASKS, ids=str)
def test_a_mask_changes_only_at_these_distances(expression, expected):
    assert distances(expression) == expected


@pytest.mark.parametrize(("expression", "reason"), UNPROVEN_MASKS)
def test_a_mask_stays_unproven(expression, reason):
    assert_refused(reason, distances, expression)


PROVEN = [
    (require_pointwise, "Cos(Unsqueeze(float(positions), [2]) * [1.0, 0.1])"),
    (require_pointwise, "Sin(MatMul(float(q) / 8.0, ones(1, 4)))"),
    (require_pointwise, "Gather(ones(64, 4), positions)"),
    (require_pointwise, "Slice(ones(64, 4), vector(past), vector(total))"),
    (require_pointwise, "Cos(float(Range(0, new, 1) + past))"),
    (require_pointwise, f"Cos(float(Where(Equal(mask, 0), 1, {COUNTED} - 1)) * 100.0)"),
    (require_pointwise, f"Max({COUNTED} - 1, 0)"),
    (require_no_length, "Reshape(x, vector(batch * new, 8)) * 2.0"),
    (require_no_length, "x + ConstantOfShape(vector(new, 1))"),
    (require_no_length, "positions - Expand(past, [1, 1])"),
    (require_uniform, "Reshape(Expand(keys, [1, 3, 1, 1]), vector(batch, total * 3, 8))"),
    (require_uniform, "Slice(keys, [0], [4], [3])"),
    (require_uniform, "Slice(keys, vector(past), [END], [2]) * 2.0"),
    (require_uniform, "x * ReduceSum(Slice(ones(64), [0], vector(new)))"),
]

UNPROVEN = [
    (require_pointwise, "Min(positions, 4096)", "Min can make one position depend on the others"),
    (require_pointwise, "positions % 4096", "Mod can make one position depend on the others"),
    (require_pointwise, "Where(ReduceMax(positions) > 4096, 0.5, 1.0) * float(positions)", "ReduceMax can make"),
    (require_pointwise, "positions / 4096", "divided into blocks"),
    (require_pointwise, "int64(float(positions) * 0.001)", "divided into blocks"),
    (require_pointwise, f"Min({COUNTED}, 4096)", "Min switches at some position"),
    (require_pointwise, "positions + Max(total - 4096, 0)", "depends on the length, past a threshold"),
    (require_pointwise, "float(positions) / float(total)", "depends on the length"),
    (require_no_length, "x * float(total)", "depends on the length"),
    (require_no_length, "x + float(total)", "depends on the length"),
    (require_no_length, "positions * new", "depends on the length"),
    (require_no_length, "x * Concat(ones(7), float(vector(total)), axis=0)", "depends on the length"),
    (require_uniform, "Slice(keys, [-4096], [END], [2])", "has a bound or is not known"),
    (require_uniform, "Slice(keys, [0], [END], [2], [2])", "has a bound or is not known"),
    (require_uniform, "Reshape(keys, vector(batch, -1, 4096))", "has a bound or is not known"),
    (require_uniform, "Compress(keys, bool(ReduceMax(mask, [0], keepdims=0)), axis=2)", "has a bound or is not known"),
    (require_pointwise, f"Min({COUNTED} - 4096, 0)", "Min switches at some position"),
    (require_pointwise, f"Min(float({COUNTED}) * 0.001, 1.0)", "Min switches at some position"),
    (require_pointwise, f"Min(Unsqueeze({COUNTED}, [2]), [4096, 4096])", "Min switches at some position"),
    (require_pointwise, f"Min({COUNTED}, Expand(4096, Shape(mask)))", "Min switches at some position"),
]


@pytest.mark.parametrize(("check", "expression"), PROVEN)
def test_a_cut_is_proven(check, expression):
    _, cut = cut_of(expression)
    assert cut.nodes
    check(cut)


@pytest.mark.parametrize(("check", "expression", "reason"), UNPROVEN)
def test_a_cut_stays_unproven(check, expression, reason):
    _, cut = cut_of(expression)
    is_about_shapes = reason in ("has a bound or is not known", "depends on the length")
    assert_refused(reason, check, cut, Code.LAYOUT if is_about_shapes else Code.NO_MATCH)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("k <= q + 3", set()),
        ("k > q - 4", {4}),
        ("(k > q + -100) | (k < 7)", {7, 100}),
        ("Min(float(positions), 4096.0) * 10.5", {4096}),
        ("positions + (total - 500)", {500}),
        ("positions + Max(Min(total, 900) - 20, 0)", {20, 900}),
        ("Slice(positions, [1], [END], [1])", set()),
    ],
    ids=str,
)
def test_the_landmarks_are_the_far_whole_numbers(expression, expected):
    _, cut = cut_of(expression)
    assert landmarks(cut) == expected
