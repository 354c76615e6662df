"""Compare two graphs that take no tokens, such as audio encoders, in one run on made-up inputs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.tensor_info import HALVES
from gqa_fuser.files.config import Config
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.probe.step import TooLarge
from gqa_fuser.report import Scenario
from gqa_fuser.runtime.session import CannotRun, Session
from gqa_fuser.verification.distance import Measure
from gqa_fuser.verification.samples.signals import Signals

_NAME = "made-up inputs"


def made_up_outputs(session: Session, facts: Facts, original: Facts, widened: bool) -> list[Array]:
    """The numeric outputs for one row of the inputs that the original's declarations and config files suggest.

    `widened` is for a session whose half precision has become float32.
    """
    values = Signals(original, Config.beside(original.index.model.path), is_held_out=False).inputs(0, {})
    feeds = {}
    for tensor in facts.signature.roles:
        if tensor.name not in values:
            raise CannotRun(f"the original has no input '{tensor.name}'")
        dtype = TensorProto.FLOAT if widened and facts[tensor].dtype in HALVES else facts[tensor].dtype
        feeds[tensor.name] = np.asarray(values[tensor.name], numpy_type(dtype or TensorProto.FLOAT), order="C")
    outputs = session.run(feeds)
    return [each.astype(np.float32) for each in outputs if isinstance(each, np.ndarray) and each.dtype.kind != "O"]


def compare_one_run(before: Callable[[], list[Array]], after: Callable[[], list[Array]], measure: Measure) -> Scenario:
    try:
        expected = before()
    except (CannotRun, TooLarge) as error:
        return Scenario(_NAME, "skipped", detail=f"the original does not run on {_NAME}: {error}")
    if not expected or not all(np.isfinite(each).all() for each in expected):
        return Scenario(_NAME, "skipped", detail=f"the original gives no finite numbers on {_NAME}")
    try:
        found = after()
    except CannotRun as error:
        return Scenario(_NAME, "failed", detail=str(error))
    if len(found) != len(expected):
        return Scenario(_NAME, "wrong", detail="the models have other outputs")
    worst = max(_error(measure, *pair) for pair in zip(expected, found, strict=True))
    if math.isinf(worst):
        return Scenario(_NAME, "wrong", detail="NaN, or another shape")
    return Scenario(_NAME, "ok" if worst <= measure.tolerance else "wrong", worst)


def _error(measure: Measure, expected: Array, found: Array) -> float:
    if expected.shape != found.shape or not np.isfinite(found).all():
        return math.inf
    if not found.size:
        return 0.0
    gaps = np.abs(found - expected)
    gap = gaps.max() if measure.quantile == 1 else np.quantile(gaps, measure.quantile)
    return float(gap / (np.abs(expected).max() or 1))
