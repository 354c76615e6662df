"""A model's restrictions in a few words each. Their own messages give the exact rule and the remedy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gqa_fuser.report import Restriction
from gqa_fuser.text.summary import Remark

_SIZES = "inputs of mismatched sizes"
_PADDING = "any padding"
_CHUNK = "several new tokens after a past"
_OPEN_MASK = "a mask that shows later tokens or padding"

# By a restriction's code, the input that breaks it. Codes with the same words are listed once.
BREAKING_INPUTS = {
    "mask_width": _SIZES,
    "cache_lengths": _SIZES,
    "token_inputs": _SIZES,
    "binary_mask": "a mask that is not all 0 and 1",
    "spare_slots": "a mask that does not cover the cache",
    "no_padding": _PADDING,
    "padded_state": _PADDING,
    "right_padding": "padding on the left or after the prompt",
    "new_padding": "padded new tokens after a past",
    "counted_mask": "padded new tokens after a past",
    "padded_batch": "a batch of unequal prompts",
    "padded_past": "padding in the past",
    "window_gap": "a padded gap past the sliding window",
    "graph_capture": "a batch with every row padded",
    "positions": "custom positions",
    "prompt_positions": "custom positions in a prompt",
    "max_positions": "too many positions",
    "short_table": "a long mask with low positions",
    "causal_bias": _OPEN_MASK,
    "hidden_padding": _OPEN_MASK,
    "unread_keys": _OPEN_MASK,
    "plain_mask": "padding, or a mask that is not causal",
    "blind_tokens": "attention to a fully masked token",
    "write_slots": "scattered writes to the cache",
    "later_slots": "reading cache slots past the new tokens",
    "one_token": _CHUNK,
    "chunk": _CHUNK,
    "batch_chunk": f"a batch with {_CHUNK}",
    "cache_history": "an edited or foreign cache",
    "window_buffer": "a window cache that changes its length",
    "growing_cache": "a cache that is not a shared buffer",
    "shared_buffer": "a shared buffer",
    "stale_keys": "a cache that passes LongRoPE's switch",
    "batch_angles": "short requests in a batch with a long one",
    "release": "a later onnxruntime",
}


def restriction_remarks(restrictions: Sequence[Restriction]) -> Iterator[Remark]:
    enforced = [each for each in restrictions if each.enforced]
    if enforced:
        text = f"Raises on: {_inputs(enforced)}."
        yield Remark(text, f"{text} --verbose has the exact rules.", f"Checked rules: {_codes(enforced)}.")
    unchecked = [each for each in restrictions if not each.enforced]
    if unchecked:
        rules = " ".join(f"({number}) {each.message}." for number, each in enumerate(unchecked, 1))
        yield Remark(
            f"Not checked, so silently wrong on: {_inputs(unchecked)}. See --verbose.",
            f"Not checked, so silently wrong on input that breaks a rule: {rules}",
            f"Not checked, so silently wrong if broken: {_codes(unchecked)}.",
        )


def _codes(restrictions: Iterable[Restriction]) -> str:
    return ", ".join(dict.fromkeys(each.code for each in restrictions))


def _inputs(restrictions: Iterable[Restriction]) -> str:
    """A model's record may hold a code that this release has no words for. Its message then stands in."""
    words = (BREAKING_INPUTS.get(each.code, f"input that breaks '{each.message}'") for each in restrictions)
    return "; ".join(dict.fromkeys(words))
