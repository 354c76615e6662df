"""From a model to its signature, and the facts that follow from that."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

from gqa_fuser.analysis import cache_lengths
from gqa_fuser.analysis.agreements import per_token_axes
from gqa_fuser.analysis.entry import with_entry
from gqa_fuser.analysis.flow import Flow
from gqa_fuser.analysis.given_roles import as_recorded, check_stated
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.input_sizes import with_sizes
from gqa_fuser.analysis.prefix_embeddings import find_front
from gqa_fuser.analysis.roles import FoundRoles, find_roles
from gqa_fuser.analysis.signature import COUNTING, Role, State
from gqa_fuser.analysis.states import kind_of_growing
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.assertion import open_assertions
from gqa_fuser.graph.index import Index, Tensor
from gqa_fuser.graph.model import Model

_logger = logging.getLogger(__name__)


def derive(
    model: Model,
    stated: Mapping[str, str] | None = None,
    *,
    remembered: Mapping[str, str] | None = None,
    optimistic: bool = True,
) -> Facts:
    """Index a model, find its signature, and infer the facts of every tensor.

    `stated` has the user's roles by the input's name, and they must fit the graph. `remembered` roles, and those in the
    model's record, were stated for another version of the model, so they are used only if they fit.
    """
    index = Index(model)
    open_assertions(index)
    fusion = model.fusion
    flow = Flow(index)
    found = find_roles(index, flow, {})
    earlier = {**(fusion.roles if fusion else {}), **(remembered or {})}
    given = _still_fitting(earlier, found, flow) | check_stated(stated or {}, found, flow)
    if given:
        found = find_roles(index, flow, given)
    if fusion and fusion.inputs:
        found = as_recorded(found, index, flow, fusion.inputs)

    # Shapes need a signature, and can then show that it was too simple: a cache is trimmed, or two lengths meet.
    signature = with_sizes(found, cache_lengths.group_caches(found), given)
    facts = Facts(index, signature, optimistic=optimistic)
    found = replace(found, front=find_front(facts))
    if found.front:
        facts = Facts(index, with_sizes(found, cache_lengths.group_caches(found), given), optimistic=optimistic)
    per_token = {tensor: axis for tensor, axis in per_token_axes(facts).items() if given.get(tensor) is not Role.STATE}
    found = cache_lengths.with_trimming(found, facts).with_per_token(per_token)
    signature = with_sizes(found, cache_lengths.group_caches(found), given)
    if signature != facts.signature:
        facts = Facts(index, signature, optimistic=optimistic)
    meetings = list(cache_lengths.meetings(facts))
    if meetings:
        signature = with_sizes(found, cache_lengths.group_caches(found, meetings), given)
        facts = Facts(index, signature, optimistic=optimistic)
    signature = with_entry(facts, flow)
    return Facts(index, signature, optimistic=optimistic) if signature.entry else facts


def derive_rewritten(model: Model, before: Facts) -> Facts:
    """The facts of a rewritten model that has kept its interface.

    The signature is carried over from `before`, because it still holds even if the new nodes show less.
    """
    index = Index(model)
    open_assertions(index)
    flow = Flow(index)
    old = before.signature

    def own(tensor: Tensor) -> Tensor:
        return index.main.tensors[tensor.name]

    def own_state(state: State) -> State:
        output = own(state.output) if state.output else None
        past = own(state.input)
        kind = kind_of_growing(past) if state.kind in COUNTING else state.kind
        return replace(state, input=past, output=output, kind=kind, readers=flow.readers(past))

    signature = replace(
        old,
        roles={own(tensor): role for tensor, role in old.roles.items()},
        infos={own(tensor): before[tensor] for tensor in old.infos},
        stated={own(tensor): role for tensor, role in old.stated.items()},
        likely=frozenset(map(own, old.likely)),
        scored=frozenset(map(own, old.scored)),
        states=tuple(map(own_state, old.states)),
        masks=tuple(replace(mask, input=own(mask.input)) for mask in old.masks),
        tokens=own(old.tokens) if old.tokens else None,
        logits=own(old.logits),
        entry=index.main.tensors.get(old.entry.name) if old.entry else None,
    )
    return Facts(index, signature, optimistic=True)


def _still_fitting(roles: Mapping[str, str], found: FoundRoles, flow: Flow) -> dict[Tensor, Role]:
    given: dict[Tensor, Role] = {}
    for name, role in roles.items():
        try:
            given |= check_stated({name: role}, found, flow)
        except UsageError as error:
            _logger.debug("a role in the model's record no longer holds: %s", error)
    return given
