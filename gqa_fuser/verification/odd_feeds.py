"""Feeds that the declared interface allows, and no generation loop makes. They test the signature."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role, State, StateKind
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe.step import Step

_OVERRIDE = 1.5  # times the default
_LARGEST_OVERRIDDEN = 2**12  # elements. A model may list all its weights as inputs


class Oddity(Enum):
    MASK_VALUES = "mask values other than 0 and 1"
    ONE_COLUMN = "a mask of one column after a past"
    SHORT_MASK = "a mask of the new tokens alone after a past"
    WIDE_MASK = "a mask that is wider than the tokens"
    UNEQUAL_CACHES = "caches of different lengths"
    LONGER_CACHE = "a longer cache in the last layer"
    GIVEN_CACHE = "a given cache with a hidden token"
    ONE_ROW = "one row of positions for a batch"
    OTHER_INPUTS = "other values in unknown inputs, and overridden defaults"


@dataclass(frozen=True)
class OddStep(Step):
    oddity: Oddity


def is_odd(step: Step, *oddities: Oddity) -> bool:
    return isinstance(step, OddStep) and step.oddity in oddities


def is_possible(facts: Facts, oddity: Oddity) -> bool:
    """True if the model has the inputs that this oddity needs."""
    if oddity is Oddity.UNEQUAL_CACHES:
        return bool(_caches_of_other_lengths(facts))
    if oddity is Oddity.LONGER_CACHE:
        return bool(_caches_of_the_last_layer(facts))
    if oddity is Oddity.ONE_ROW:
        return facts.signature.positions is not None and not isinstance(facts.signature.batch, int)
    if oddity is Oddity.OTHER_INPUTS:
        return not {Role.UNKNOWN, Role.SCORE_MASK}.isdisjoint(facts.signature.roles.values()) or bool(
            _overridable(facts)
        )
    needs_a_past = oddity in (Oddity.ONE_COLUMN, Oddity.SHORT_MASK, Oddity.GIVEN_CACHE)
    return facts.signature.mask is not None and (bool(facts.signature.caches) or not needs_a_past)


def made_odd(
    facts: Facts, step: OddStep, feeds: Mapping[str, Array], numpy_type: Callable[[int], np.dtype[Any]]
) -> dict[str, Array]:
    """The feeds that the step's oddity changes, with their new values."""
    if step.oddity is Oddity.UNEQUAL_CACHES:
        states = _caches_of_other_lengths(facts)
        return {state.input.name: np.delete(feeds[state.input.name], 0, state.time_axis) for state in states}
    if step.oddity is Oddity.LONGER_CACHE:
        states = _caches_of_the_last_layer(facts)
        return {state.input.name: feeds[state.input.name].repeat(2, state.time_axis) for state in states}
    if step.oddity is Oddity.ONE_ROW and (positions := facts.signature.positions):
        return {positions.name: feeds[positions.name][..., :1, :].copy()}
    if step.oddity is Oddity.OTHER_INPUTS:
        return _other_values(facts, feeds, numpy_type)
    mask = facts.signature.mask
    return {mask.name: _odd_mask(step, feeds[mask.name])} if mask else {}


def _odd_mask(step: OddStep, mask_bt: Array) -> Array:
    oddity = step.oddity
    if oddity is Oddity.GIVEN_CACHE:  # the step itself has it
        return mask_bt
    if oddity in (Oddity.ONE_COLUMN, Oddity.SHORT_MASK):
        return mask_bt[:, -1 if oddity is Oddity.ONE_COLUMN else -step.new :].copy()
    if oddity is Oddity.WIDE_MASK:
        return np.concatenate([mask_bt, mask_bt[:, -1:]], axis=1)
    return Step.of(mask_bt.astype(np.int64), 1).revalued().mask.astype(mask_bt.dtype)


def _caches_of_other_lengths(facts: Facts) -> list[State]:
    """The growing caches that are not declared to be as long as the first."""
    growing = [state for state in facts.signature.caches.values() if state.kind is StateKind.GROWING]
    open_ended = [state for state in growing if not isinstance(state.declared_length, int)]
    others = [state for state in open_ended if state.declared_length != open_ended[0].declared_length]
    return others or [state for state in open_ended[2:] if state.declared_length is None]


def _caches_of_the_last_layer(facts: Facts) -> list[State]:
    """The last layer's growing caches, however their lengths are declared.

    The list is empty if no other layer has any.
    """
    growing = [state for state in facts.signature.of_kind(StateKind.GROWING) if not isinstance(state.length, int)]
    last = [state for state in growing if state.readers == growing[-1].readers]
    return last if len(last) < len(growing) else []


def _overridable(facts: Facts) -> list[Tensor]:
    return [tensor for tensor in facts.index.main.tensors.values() if _is_small_float(tensor.default)]


def _is_small_float(default: TensorProto | None) -> bool:
    return default is not None and default.data_type in FLOATS and math.prod(default.dims) <= _LARGEST_OVERRIDDEN


def _other_values(
    facts: Facts, feeds: Mapping[str, Array], numpy_type: Callable[[int], np.dtype[Any]]
) -> dict[str, Array]:
    changed = {}
    for tensor, role in facts.signature.roles.items():
        if role is Role.UNKNOWN and tensor is not facts.signature.tokens:
            usual = feeds[tensor.name]
            alternating = (np.arange(usual.size).reshape(usual.shape) + 1) % 2
            changed[tensor.name] = np.asarray(alternating, usual.dtype)
        if role is Role.SCORE_MASK and tensor in facts.signature.scored:
            changed[tensor.name] = _free_mask(feeds[tensor.name])
    for tensor in _overridable(facts):
        assert tensor.default is not None
        default = facts.index.model.weights.array(tensor.default).astype(np.float32)
        with np.errstate(over="ignore"):
            changed[tensor.name] = np.asarray(default * _OVERRIDE, numpy_type(tensor.default.data_type))
    return changed


def _free_mask(causal: Array) -> Array:
    """A mask that is not causal.

    Each query sees what the last one does, less every third key. An additive mask also gets some finite weights.
    """
    places = np.add.outer(np.arange(causal.shape[-2]), np.arange(causal.shape[-1]))
    hidden = causal.min()
    free = np.where(places % 3 == 0, hidden, causal[..., -1:, :])
    return np.asarray(free - places % 2 if hidden < 0 else free, causal.dtype)
