"""The only way for a recogniser to run part of a graph: under a named audit.

An audit proves that what probes show holds at every size, and says which inputs of the model its probes vary. A cut
that reads any other input is refused, and so is one that reads a weight which a caller can override.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gqa_fuser.analysis.signature import Role
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.graph.weights import Array
from gqa_fuser.probe import audit as proofs
from gqa_fuser.probe.cut import Cut
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step

T = TypeVar("T")


@dataclass(frozen=True)
class Audit(Generic[T]):
    prove: Callable[[Evaluator, Cut], T]  # raises Refuse
    varied: Collection[Role] = ()
    code: Code = Code.NO_MATCH  # for an input that is not varied
    is_guarded: bool = False  # the cut stays in the model, where a guard checks each result. It may read anything


def _checks(*checks: Callable[[Cut], None]) -> Callable[[Evaluator, Cut], None]:
    def prove(_: Evaluator, cut: Cut) -> None:
        for check in checks:
            check(cut)

    return prove


def _landmarks_of_the_mask(_: Evaluator, cut: Cut) -> set[int]:
    proofs.require_no_length(cut)
    return proofs.landmarks(cut)


UNIFORM = Audit(_checks(proofs.require_uniform))
# For a cut in which each condition that reads the mask has passed MASK on its own.
UNIFORM_BUT_FOR_PADDING = Audit(_checks(proofs.require_uniform), (Role.MASK,), code=Code.LAYOUT)
CACHE = Audit(_checks(proofs.require_uniform), code=Code.CACHE_UPDATE)
LINEAR_BY_TOKEN = Audit(_checks(proofs.require_uniform, proofs.require_no_length), code=Code.LATENT_ATTENTION)
PER_TOKEN = Audit(_checks(proofs.require_uniform, proofs.require_no_length))
CONSTANT = Audit(_checks(proofs.require_constant))
CHOICE = Audit(_checks(proofs.require_no_size))
POINTWISE = Audit(_checks(proofs.require_pointwise), (Role.POSITIONS, Role.MASK))
CHANNELS = Audit(proofs.channel_labels, (Role.POSITIONS, Role.MASK, Role.SLOTS, Role.OFFSET, Role.BRANCH))
MASK = Audit(proofs.mask_distances, (Role.MASK,))
LENGTHS = Audit(_checks(proofs.require_plain_count), (Role.MASK, Role.BRANCH))
# Weaker than the others: it gives the lengths near which the caller has to probe, and does not prove that there are no
# more. For the masks of later nodes, which stay in the model as they are.
LANDMARKS = Audit(lambda _, cut: proofs.landmarks(cut), (Role.MASK, Role.POSITIONS, Role.SLOTS, Role.BRANCH))
# For a factor that clears the padding. Neither a size nor the positions may decide whether it does.
CLEARING = Audit(_landmarks_of_the_mask, (Role.MASK, Role.SLOTS, Role.BRANCH))
GUARDED = Audit(_checks(), is_guarded=True)


class Probe(Generic[T]):
    """A cut from the `free` tensors to `outputs` that has passed an audit, with the audit's `proof`.

    Making one raises Refuse if the audit fails.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        audit: Audit[T],
        scope: Scope,
        outputs: Sequence[Tensor],
        free: Collection[Tensor] = (),
    ) -> None:
        self._evaluator = evaluator
        self._free = free
        self.cut = evaluator.unaudited_cut(scope, outputs, free)
        if not audit.is_guarded:
            self._require_varied(audit)
        self.proof = audit.prove(evaluator, self.cut)

    def _require_varied(self, audit: Audit[Any]) -> None:
        roles = self.cut.facts.signature.roles
        for tensor in self.cut.fed:
            if tensor in self._free or tensor.constant is not None or self.cut.info(tensor).is_known:
                continue
            if tensor.default is not None:
                raise Refuse(audit.code, f"it depends on {overridable(tensor)}")
            if roles.get(tensor) not in audit.varied:
                raise Refuse(audit.code, f"it depends on the input '{tensor.name}'")

    def run(self, step: Step, given: Mapping[Tensor, Array] | None = None) -> list[Array]:
        return self._evaluator.run(self.cut, step, given)


def fingerprint_of(evaluator: Evaluator, scope: Scope, outputs: Sequence[Tensor], free: Collection[Tensor] = ()) -> int:
    """A number that is equal for tensors that are computed alike. Nothing is run, so it needs no audit."""
    return evaluator.fingerprint(evaluator.unaudited_cut(scope, outputs, free))


def leaves_of(evaluator: Evaluator, scope: Scope, tensor: Tensor) -> list[Tensor]:
    """The inputs, weights and sizes that a tensor is computed from. Nothing is run."""
    return evaluator.unaudited_cut(scope, [tensor]).fed


def overridable(tensor: Tensor) -> str:
    """The words with which a refusal names a weight that is also an input."""
    return f"'{tensor.name}', which a caller can override (remove it from the graph's inputs to make it a constant)"
