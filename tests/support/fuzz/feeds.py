"""Draw what a case's decoder is given. A feed is a few steps, between which each model keeps its own cache."""

import random
from dataclasses import dataclass, field, replace

import numpy as np

from support.synthetic import VOCABULARY

ODD_FEEDS = 3  # for each case, besides a plain feed and two padded ones
PADDINGS = ("left", "right", "gap", "scattered")
SPARE_SLOTS = 5  # in a shared buffer


@dataclass(frozen=True)
class Step:
    tokens: np.ndarray  # [batch, new]
    mask: np.ndarray  # as it is fed
    unpadded: np.ndarray  # [batch, past + new]: what the model makes of the mask
    positions: np.ndarray  # [batch, new]
    extras: dict = field(default_factory=dict)  # the other inputs, and overridden defaults

    @property
    def new(self):
        return self.tokens.shape[1]

    @property
    def past(self):
        return self.unpadded.shape[1] - self.new


@dataclass(frozen=True)
class Feed:
    name: str
    steps: tuple[Step, ...]
    pasts: tuple[int, ...]  # the length of each layer's cache at the start, which holds random numbers
    capacity: int = 0  # of a buffer that past and present share


def draw(case, interface, shared_buffer):
    return _Drawer(case, interface).feeds(shared_buffer)


class _Drawer:
    def __init__(self, case, interface):
        self.case = case
        self.odd = case.oddities
        self.interface = interface
        self.chance = random.Random(f"feeds {case.seed}")
        self.pick = self.chance.choice
        self.random = np.random.default_rng(case.seed)
        self.has_mask = "attention_mask" in interface.dtypes
        self.continues = bool(interface.caches) and "past" not in interface.fixed

    def feeds(self, shared_buffer):
        feeds = [self.generation("plain")]
        kinds = [self.chunks, self.shifted, self.restarted, self.long, self.given_cache]
        if self.has_mask:
            feeds.append(self.generation("padded", self.pick(["left", "left", "gap", "scattered"])))
            feeds.append(self.generation("padded", "right"))
            kinds += [self.mask_values, self.narrow_mask, self.other_width, self.late_padding, self.evicted]
        if shared_buffer and self.continues:
            kinds += [self.shared, self.shared]
        chosen = self.chance.sample(kinds, ODD_FEEDS)
        if self.continues and self.case.variant.layers > 1:
            chosen.append(self.unequal_caches)
        if self.odd & {"summed_positions", "mask_equals_one", "mask_is_positive"}:
            chosen.append(self.mask_values)
        if self.interface.defaults:
            chosen.append(self.overridden)
        return feeds + [kind() for kind in chosen]

    def generation(self, name, padding=None, sizes=None, past=0, batch=None):
        """A prompt with that padding, and then unpadded tokens. `sizes` is the number of tokens in each step."""
        fixed = self.interface.fixed
        batch = fixed.get("batch", batch or self.pick([2, 3] if padding else [1, 2]))
        sizes = sizes or [self.pick([4, 7, 9]), 1, 1]
        if not self.continues:
            sizes = [fixed.get("new", sizes[0])]
            past = fixed.get("past", 0)
        mask = np.ones((batch, past + sum(sizes)), np.int64)
        if padding and self.has_mask:
            self.pad(mask[:, : past + sizes[0]], padding)
            name = f"{name} ({padding})"
        tokens = self.random.integers(0, VOCABULARY, mask.shape)
        positions = np.where(mask == 1, mask.cumsum(axis=1) - 1, self.pick([0, 1]))
        extras = self.extras(mask.shape)
        steps = []
        start = past
        for size in sizes:
            stop = start + size
            seen = mask[:, :stop]
            steps.append(Step(tokens[:, start:stop], seen, seen == 1, positions[:, start:stop], extras(start, stop)))
            start = stop
        return Feed(name, tuple(steps), (past,) * self.case.variant.layers)

    def pad(self, prompt, padding):
        """The first of several rows stays whole."""
        width = prompt.shape[1]
        if width == 1:
            return
        for row in prompt[1:] if len(prompt) > 1 else prompt:
            count = self.chance.randrange(1, width)
            if padding == "scattered":
                row[self.chance.sample(range(width), count)] = 0
            else:
                start = {"left": 0, "right": width - count, "gap": (width - count + 1) // 2}[padding]
                row[start : start + count] = 0

    def extras(self, shape):
        """A function from a step's slots to the values of the inputs that no decoder is expected to have."""
        numbers = self.random.integers(0, 3, shape)
        is_unused_wide = self.interface.unused_is_wide
        heat = self.pick([0.0, 0.7])

        def of_step(start, stop):
            values = {
                "unused_input": numbers[:, 0 if is_unused_wide else start : stop],
                "token_types": numbers[:, start:stop],
                "position_offset": numbers[:, :1],
                "documents": np.sort(numbers)[:, :stop],
                "temperature": np.array([heat]),
                "extra": self.random.normal(0, 1, (shape[0], 1, stop - start, stop)),
            }
            return {name: value for name, value in values.items() if name in self.interface.dtypes}

        return of_step

    def any_generation(self, name, **options):
        return self.generation(name, self.pick([None, None, "right", *PADDINGS]), **options)

    def chunks(self):
        return self.any_generation("chunks", sizes=[self.pick([1, 5]), 3, 1, 4], batch=self.pick([1, 1, 2]))

    def long(self):
        return self.any_generation("long", sizes=[self.pick([23, 37]), 1])

    def given_cache(self):
        return self.any_generation("given cache", sizes=[self.pick([1, 3]), 1], past=self.pick([1, 6, 40]))

    def shifted(self):
        offset = self.pick([1, 9, 120])
        return _each(self.any_generation("shifted"), lambda step: replace(step, positions=step.positions + offset))

    def restarted(self):
        return _each(self.any_generation("restarted"), lambda step: replace(step, positions=step.positions % 3))

    def mask_values(self):
        feed = self.any_generation("mask values")
        if "bool_mask" in self.odd:
            return feed
        values = self.pick([[2], [1, 2, 3], [1, 1, -1], [1, 0.5] if "float_mask" in self.odd else [1, 7]])
        factors = self.random.choice(values, feed.steps[-1].mask.shape)
        return _each(feed, lambda step: self.with_values(step, step.mask * factors[:, : step.mask.shape[1]]))

    def with_values(self, step, mask):
        unpadded = mask != 0
        if "mask_equals_one" in self.odd:
            unpadded = mask.astype(np.int64) == 1
        if "mask_is_positive" in self.odd:
            unpadded = mask > 0
        return replace(step, mask=mask, unpadded=unpadded)

    def narrow_mask(self):
        feed = self.generation("narrow mask", sizes=[self.pick([1, 6]), self.pick([1, 1, 2])], batch=self.pick([1, 2]))
        last = feed.steps[-1]
        return _ending(feed, replace(last, mask=last.mask[: self.pick([1, None]), :1]))

    def other_width(self):
        feed = self.generation("other mask width", sizes=[6, 1])
        last = feed.steps[-1]
        if self.pick([True, False, False]):
            return _ending(feed, replace(last, mask=last.mask[:1]))
        more = np.full((len(last.mask), self.pick([1, 4])), self.pick([0, 1]))
        parts = [more, last.mask] if "own_lengths" in self.odd else [last.mask, more]
        return _ending(feed, replace(last, mask=np.concatenate(parts, axis=1)))

    def late_padding(self):
        """A row has ended, and is given padding from then on."""
        feed = self.generation("late padding", sizes=[5, 1, 1], batch=2)
        return _each(feed, lambda step: _padded(step, slice(5, None)))

    def evicted(self):
        """The last step hides a token that earlier ones saw."""
        feed = self.generation("evicted token", sizes=[5, 1])
        slot = self.pick([0, 2])
        return _ending(feed, _padded(feed.steps[-1], slice(slot, slot + 1)))

    def shared(self):
        feed = self.any_generation("shared buffer")
        return replace(feed, capacity=feed.steps[-1].mask.shape[1] + self.pick([0, SPARE_SLOTS]))

    def unequal_caches(self):
        pasts = self.pick([(4, 9), (9, 4), (0, 5), (5, 0)])
        feed = self.generation("unequal caches", sizes=[self.pick([1, 1, 3])], past=max(pasts), batch=1)
        return replace(feed, pasts=pasts)

    def overridden(self):
        values = {name: np.asarray(value * np.float32(1.5)) for name, value in self.interface.defaults.items()}
        return _each(self.any_generation("overridden"), lambda step: replace(step, extras=step.extras | values))


def _each(feed, change):
    return replace(feed, steps=tuple(change(step) for step in feed.steps))


def _ending(feed, last):
    return replace(feed, steps=(*feed.steps[:-1], last))


def _padded(step, slots):
    mask = step.mask.copy()
    mask[-1, slots] = 0
    return replace(step, mask=mask, unpadded=mask == 1)
