"""The graphs beside a graph that make its inputs, or go on from its outputs. They are known by their interfaces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.size import Size
from gqa_fuser.analysis.tensor_info import FLOATS
from gqa_fuser.errors import GqaFuserError
from gqa_fuser.files.config import Config
from gqa_fuser.files.locate import top_models
from gqa_fuser.files.read import load
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import MATRIX_PRODUCTS
from gqa_fuser.graph.refusal import Refuse
from gqa_fuser.verification.generator import continues, cross_caches, encoder_inputs, is_for_later_steps, takes_ids


class Partners:
    """Finds a graph's partners in its export. No other graph is read unless this one lacks something.

    If `models` are given, it looks among those instead.
    """

    def __init__(self, facts: Facts, config: Config, models: Sequence[Model] | None = None) -> None:
        self.facts = facts
        self._config = config
        self._models = models
        self._derived: dict[int, Facts | None] = {}
        self._lossy: dict[tuple[str, ...], Model] = {}

    def of(self, partner: Facts) -> Partners:
        """The partners of a partner, such as an encoder's embedding graph."""
        return Partners(partner, self._config, self._models).replaced_by(list(self._lossy.values()))

    def replaced_by(self, lossy: Sequence[Model]) -> Partners:
        """The same partners, of which each is run as the model among these that has its interface."""
        partners = copy(self)
        partners._lossy = {_names(model): model for model in lossy}
        return partners

    def as_run(self, partner: Facts) -> Facts:
        lossy = self._lossy.get(_names(partner.index.model))
        return derive(lossy) if lossy else partner

    @cached_property
    def neighbours(self) -> list[Model]:
        """The other graphs. Of those with one interface, such as one graph in each precision, only the largest."""
        if self._models is not None:
            return list(self._models)
        own = self.facts.index.model.path
        models = []
        with suppress(OSError):  # a folder may let a file be opened, and not be listed
            for path in top_models(self._config.folder) if self._config.folder else ():
                with suppress(GqaFuserError, OSError):
                    models += [] if own and path.samefile(own) else [load(path)]
        by_interface = {_names(model): model for model in sorted(models, key=lambda model: model.weight_bytes)}
        return sorted(by_interface.values(), key=lambda model: model.node_count)

    @property
    def has_any(self) -> bool:
        """True if the samples involve another graph."""
        decoders = [each for each in (self.first, self.later) if each is not self.facts]
        return any([*decoders, self.encoder, self.embedder])

    def find(self, is_it: Callable[[Facts], bool]) -> Facts | None:
        """The smallest neighbour that passes this test."""
        for number, model in enumerate(self.neighbours):
            if number not in self._derived:
                self._derived[number] = None
                with suppress(GqaFuserError, Refuse):
                    self._derived[number] = derive(model)
            if (facts := self._derived[number]) and is_it(facts):
                return facts
        return None

    @cached_property
    def first(self) -> Facts:
        """The graph that takes the prompt: this one, unless it is for the later steps and has such a partner."""
        if not is_for_later_steps(self.facts):
            return self.facts
        return self.find(lambda other: _takes_prompts(other) and _hands_over(other, self.facts)) or self.facts

    @cached_property
    def later(self) -> Facts | None:
        """The graph that takes the steps after the prompt."""
        if continues(self.facts):
            return self.facts
        if len(self.facts.index.main.outputs) == 1 or not _takes_prompts(self.facts):
            return None
        return self.find(lambda other: continues(other) and _hands_over(self.facts, other))

    @property
    def encoded(self) -> list[Tensor]:
        """The inputs of `first` that an encoder has to fill: its states or, without such an input, the cross caches."""
        return encoder_inputs(self.first) or cross_caches(self.first)

    @cached_property
    def encoder(self) -> Facts | None:
        def is_it(other: Facts) -> bool:
            is_source = not other.signature.states and not encoder_inputs(other) and _multiplies(other)
            return is_source and _gives(other, [self.first[tensor].shape for tensor in self.encoded])

        found = self.find(is_it) if self.encoded else None
        if found and not found.signature.tokens and not takes_ids(self.facts):
            # In a model whose graphs take embeddings, a tower may feed a text encoder of the same width.
            return self.find(lambda other: bool(other.signature.tokens) and is_it(other)) or found
        return found

    @cached_property
    def embedder(self) -> Facts | None:
        """The graph that turns token ids into this one's embeddings."""
        tokens = self.facts.signature.tokens
        if tokens is None or self.facts.signature.roles[tokens] is not Role.EMBEDDINGS:
            return None
        shapes = [self.facts[tokens].shape]
        return self.find(lambda other: takes_ids(other) and not _multiplies(other) and _gives(other, shapes))

    @cached_property
    def tower(self) -> Facts | None:
        """The graph that turns an image into features, which take the place of some embeddings."""
        tokens = self.facts.signature.tokens
        if tokens is None or self.embedder is None:
            return None
        width = self.facts[tokens].dims[-1]
        shapes = [(None, width), (None, None, width)]
        return self.find(lambda other: not other.signature.tokens and any(_gives(other, [each]) for each in shapes))


def _names(model: Model) -> tuple[str, ...]:
    return tuple(name for name, _ in model.interface)


def _multiplies(facts: Facts) -> bool:
    return any(node.op in MATRIX_PRODUCTS for node in facts.index.nodes())


def _takes_prompts(facts: Facts) -> bool:
    signature = facts.signature
    return signature.tokens is not None and not isinstance(signature.new, int) and not is_for_later_steps(facts)


def _hands_over(first: Facts, later: Facts) -> bool:
    """True if two graphs have tokens and logits of one kind, and the first gives caches that the later one takes."""
    widths = [(facts[facts.signature.logits].shape or ())[-1:] for facts in (first, later)]
    caches = [state.input for state in later.signature.states if state.input not in encoder_inputs(later)]
    are_alike = takes_ids(first) == takes_ids(later) and _may_be_equal(*widths)
    return are_alike and _gives(first, [later[cache].shape for cache in caches])


def _gives(facts: Facts, shapes: Sequence[Sequence[Size | None] | None]) -> bool:
    """True if the graph has as many float outputs, and one that may have each of these shapes."""
    outputs = [facts[output].shape for output in facts.index.main.outputs if facts[output].dtype in FLOATS]
    return len(outputs) >= len(shapes) and all(any(_may_be_equal(each, shape) for each in outputs) for shape in shapes)


def _may_be_equal(first: Sequence[Size | None] | None, second: Sequence[Size | None] | None) -> bool:
    """False if two shapes differ in rank or in a fixed size. The rows do not count, since they can be repeated."""
    if first is None or second is None:
        return True
    pairs = list(zip(first, second, strict=False))[len(first) > 1 :]
    return len(first) == len(second) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
