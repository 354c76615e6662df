"""Error feedback, and the rows of calibration that it works from."""

import numpy as np
import pytest
from onnx import TensorProto
from support import fixture

import gqa_fuser
from gqa_fuser import Options
from gqa_fuser.quantization import blocks, error_feedback
from gqa_fuser.quantization.blocks import Inputs, byte_values, quantize
from gqa_fuser.quantization.error_feedback import Feedback
from gqa_fuser.quantization.product_inputs import ProductInputs
from gqa_fuser.verification.samples import sampler
from gqa_fuser.verification.staged_session import StagedSession

RANDOM = np.random.default_rng(0)


def correlated(rows, width, seed):
    """Rows that lie near 12 directions, with channels of unequal size. Only the directions are the same each time."""
    fixed, own = np.random.default_rng(width), np.random.default_rng(seed)
    near = own.standard_normal((rows, 12)) @ fixed.standard_normal((12, width)) + own.standard_normal((rows, width))
    return (near * np.exp(fixed.standard_normal(width))).astype(np.float32)


def rounded(weights, inputs, block_size=32):
    packed, scales = quantize(weights, inputs, 4, block_size, TensorProto.FLOAT)
    return (byte_values(4)[packed].reshape(*scales.shape, -1) * scales[..., None]).reshape(len(weights), -1)


def with_feedback(weights, rows):
    feedback = Feedback.of(rows)
    return rounded(weights, Inputs(feedback.importance_k, feedback))


@pytest.mark.parametrize(("width", "rows", "most"), [(96, 2000, 0.3), (300, 2000, 0.3), (300, 100, 0.7)])
def test_a_products_error_falls_on_rows_that_calibration_has_not_seen(width, rows, most):
    weights = np.random.default_rng(1).standard_normal((40, width), np.float32)
    seen, unseen = correlated(rows, width, 2), correlated(500, width, 3)
    plain = rounded(weights, Inputs(np.square(seen).sum(axis=0)))
    fed_back = with_feedback(weights, seen)
    errors = [np.square(unseen @ (each[:, :width] - weights).T).sum() for each in (fed_back, plain)]
    assert errors[0] < most * errors[1]
    assert not fed_back[:, width:].any()


def test_the_factor_is_numpys():
    rows = correlated(500, 300, 0)
    rows /= np.linalg.norm(rows, axis=0)
    expected = np.linalg.cholesky(rows.T.astype(np.float64) @ rows + 0.5 * np.eye(300)).T
    np.testing.assert_allclose(error_feedback._cholesky(rows, 1.5), expected, atol=1e-4)


def test_zeros_stay_zeros_beside_silent_channels_in_any_pieces(monkeypatch):
    weights = RANDOM.standard_normal((20, 96), np.float32)
    weights[3], weights[5, 32:64] = 0, 0
    rows = correlated(400, 96, 0)
    rows[:, ::7] = 0
    whole = with_feedback(weights, rows.copy())
    assert np.isfinite(whole).all() and not whole[3].any() and not whole[5, 32:64].any()
    assert np.abs(whole - weights)[:, ::7].max() < np.abs(weights).max() / 4
    monkeypatch.setattr(blocks, "_FEEDBACK_PIECE", 7 * 96)
    assert np.mean(with_feedback(weights, rows) == whole) > 0.99
    assert Feedback.of(np.zeros((10, 96), np.float32)) is None


def test_rows_come_back_with_none_far_longer_than_the_rest():
    rows = correlated(50, 64, 0)
    given = rows.copy()
    given[0] *= 1e6
    given[1, 5], given[2] = np.inf, 0
    inputs = ProductInputs()
    inputs.add("x", given[:20].reshape(2, 10, 64))
    inputs.add("x", given[20:])
    found = inputs.rows(["x", "never seen"], most=100)
    lengths = np.linalg.norm(found, axis=1)
    assert len(found) == 48 and lengths[0] == pytest.approx(3, 0.02) and np.median(lengths) == pytest.approx(1, 0.02)
    scale = np.median(np.linalg.norm(given[[0, *range(3, 50)]], axis=1))
    assert np.abs(found[1:] * scale - rows[3:]).max() < 0.02 * np.abs(rows).max()
    assert len(inputs.rows(["x"], most=24)) == 24 and inputs.rows(["never seen"], most=100) is None


@pytest.mark.parametrize("name", ["optimum-llama", "optimum116-llama-merged"])
def test_a_model_loses_less(name):
    """The gain is small, since the activations of random weights hardly vary together."""
    plain, calibrated = (
        gqa_fuser.fuse(fixture(name), options=Options(precision="int4", calibrate=calibrate)).report.loss
        for calibrate in (False, True)
    )
    assert calibrated.divergence < 0.9 * plain.divergence


def stored(model):
    return sorted(each.raw_data for each in model.graph.initializer if each.data_type == TensorProto.UINT8)


def test_the_last_layers_are_calibrated_on_every_token_whatever_the_model_gives():
    whole, last = (
        gqa_fuser.fuse(fixture("optimum-llama"), options=Options(precision="int4", last_token_logits=selects)).model
        for selects in (False, True)
    )
    assert stored(whole) == stored(last)


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"precision": "w8a8"}, {"kv_cache": "int8"}, {"bits": 6}])
def test_a_large_model_is_never_in_memory_whole(options, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_KEPT_BYTES", 0)
    kept, stages, opened = [], set(), StagedSession.__init__

    def open_session(self, model, keeps, *others, **named):
        kept.extend([model.weight_bytes] * keeps)
        opened(self, model, keeps, *others, **named)

    monkeypatch.setattr(StagedSession, "__init__", open_session)
    options = Options(last_token_logits=True, **options)
    report = gqa_fuser.fuse(fixture("optimum-llama"), options=options, progress=lambda *at: stages.add(at[0])).report
    assert max(kept, default=0) < fixture("optimum-llama").stat().st_size / 3
    assert report.loss.text == "sampled" and {"Sampling", "Calibrating"} <= stages
