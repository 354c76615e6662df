"""Draw what a case's decoder is given. A feed is a few steps, between which each model keeps its own cache."""

import random
from dataclasses import dataclass, field, replace

import numpy as np

from support.fuzz.model import SLOTS
from support.synthetic import VOCABULARY

ODD_FEEDS = 3  # for each case, besides a plain feed and two padded ones
PADDINGS = ("left", "right", "gap", "scattered")
EDITS = ("hide", "trim", "crop", "slide", "delete", "join", "repeat", "reorder", "bring", "hand over")
SPARE_SLOTS = 5  # in a shared buffer


@dataclass(frozen=True)
class Edit:
    """Of every cache, as [batch, heads, slots, size]. A column of -1 is one of zeros."""

    name: str
    rows: list
    columns: list

    def of(self, array, axis):
        widths = [(0, int(each == axis)) for each in range(array.ndim)]
        return np.pad(array[self.rows], widths).take(self.columns, axis)


BROUGHT = "the cache that the original made"  # in place of an edit
HANDED_OVER = "the cache that the fused model made"


@dataclass(frozen=True)
class Step:
    tokens: np.ndarray  # [batch, new]
    mask: np.ndarray  # as it is fed
    unpadded: np.ndarray  # [batch, past + new]: what the model makes of the mask
    positions: np.ndarray  # [batch, new]
    extras: dict = field(default_factory=dict)  # the other inputs, and overridden defaults
    edits: tuple = ()  # what the caller does to the caches before it
    one_row: tuple = ()  # the inputs that it gives once for the whole batch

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
        chosen += self.callers()
        return [self.as_read(feed) for feed in feeds + [kind() for kind in chosen]]

    def callers(self):
        """The feeds of a caller who does more than append."""
        kinds = [self.one_row] if "position_ids" in self.interface.dtypes else []
        if "static_cache" in self.odd:
            return [*kinds, self.rerun]
        if self.continues and self.has_mask:
            kinds.append(self.short_mask)
        if self.continues and self.has_mask and not self.odd & {"trimmed_cache", "new_keys_only"}:
            kinds += [self.edited, self.edited]
        return kinds

    def as_read(self, feed):
        """No entry of a mask of segment numbers is padding. A static cache's mask has a column for each slot."""
        if "segments" in self.odd:
            return _each(feed, lambda step: replace(step, unpadded=np.ones_like(step.unpadded)))
        if "static_cache" in self.odd:
            return _each(feed, _for_a_static_cache)
        return feed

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

    def one_row(self):
        names = self.pick([("position_ids",), ("position_ids", "token_types")])
        feed = self.generation("one row for the batch", self.pick([None, None, "right"]), batch=3)
        steps = [replace(step, positions=step.positions[[0] * len(step.tokens)], one_row=names) for step in feed.steps]
        return replace(feed, steps=tuple(steps))

    def short_mask(self):
        """It does not cover a prefix that is in the cache: of every layer, or of the last."""
        layers = self.case.variant.layers
        own, prefix = self.pick([0, 2]), self.pick([1, 3, 5])
        feed = self.generation("short mask", sizes=[self.pick([1, 3]), 1], past=own + prefix, batch=self.pick([1, 2]))
        pasts = (*[own] * (layers - 1), own + prefix) if self.pick([True, False]) else feed.pasts
        return replace(_each(feed, lambda step: replace(step, mask=step.mask[:, prefix:])), pasts=pasts)

    def rerun(self):
        """An earlier token is run again in its own slot, and then the generation goes on."""
        first, later = self.generation("token run again", sizes=[8, 1]).steps
        again = Step(first.tokens[:, 3:4], first.mask[:, :4], first.unpadded[:, :4], first.positions[:, 3:4])
        extras = {name: value[:, 3:4] if name == "token_types" else value for name, value in first.extras.items()}
        return Feed("token run again", (first, replace(again, extras=extras), later), (0,) * self.case.variant.layers)

    def edited(self):
        """A padded prompt, and then steps before each of which the caller changes the mask or the caches."""
        feed = self.generation("", self.pick([None, "left", *PADDINGS]), sizes=[self.pick([5, 8])], batch=3)
        steps, names = list(feed.steps), []
        for _ in range(3):
            mask, edits = steps[-1].mask.copy(), []
            for kind in self.chance.sample(EDITS, self.pick([0, 1, 1, 2])):
                edit = self.edit(kind, mask)
                mask = edit.of(mask, 1) if isinstance(edit, Edit) else mask
                edits += [edit] if edit else []
                names.append(kind)
            mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
            if self.chance.random() < 0.15:
                mask[-1, -1] = 0
                names.append("pause")
            tokens = self.random.integers(0, VOCABULARY, (len(mask), 1))
            positions = np.maximum(mask.sum(axis=1, keepdims=True) - 1, 0)
            extras = self.extras(mask.shape)(mask.shape[1] - 1, mask.shape[1])
            steps.append(Step(tokens, mask, mask == 1, positions, extras, tuple(edits)))
        return replace(feed, name=f"edited ({', '.join(names)})", steps=tuple(steps))

    def edit(self, kind, mask):
        """None for one that changes the mask alone, in place."""
        rows, columns = list(range(len(mask))), list(range(mask.shape[1]))
        column = self.chance.choice(columns)
        if kind == "hide":
            mask[self.chance.choice(rows), column] = 0
            return None
        if kind in ("bring", "hand over"):
            return BROUGHT if kind == "bring" else HANDED_OVER
        if kind in ("trim", "reorder") and "batch" not in self.interface.fixed:
            rows = rows[-1:] if kind == "trim" else self.chance.choices(rows, k=3)
        kept = {
            "trim": columns[int(mask[rows].any(axis=0).argmax()) :],
            "crop": columns[: column + 1],
            "slide": columns[column:],
            "delete": columns[:column] + columns[column + 1 :] or columns,
            "join": [-1, -1, *columns],
            "repeat": columns + columns[:2],
        }
        return Edit(kind, rows, kept.get(kind, columns))

    def overridden(self):
        values = {name: np.asarray(value * np.float32(1.5)) for name, value in self.interface.defaults.items()}
        return _each(self.any_generation("overridden"), lambda step: replace(step, extras=step.extras | values))


def _for_a_static_cache(step):
    mask = np.pad(step.mask, [(0, 0), (0, max(SLOTS - step.mask.shape[1], 0))])
    return replace(step, mask=mask, extras=step.extras | {"cache_position": step.past + np.arange(step.new)})


def _each(feed, change):
    return replace(feed, steps=tuple(change(step) for step in feed.steps))


def _ending(feed, last):
    return replace(feed, steps=(*feed.steps[:-1], last))


def _padded(step, slots):
    mask = step.mask.copy()
    mask[-1, slots] = 0
    return replace(step, mask=mask, unpadded=mask == 1)
