"""Where a provider puts a model's nodes, from the profile of one step."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import InputError
from gqa_fuser.probe.step import TooLarge
from gqa_fuser.report import Placement
from gqa_fuser.runtime.session import CannotRun
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.scenarios import ScenarioSpec
from gqa_fuser.verification.timing import can_share, forward_pass

_DECODE = ScenarioSpec("decode", ("1",), (), cached=4)
_PROMPT = ScenarioSpec("prompt", ("1111",), ())
_TO_HOST = "MemcpyToHost"
_FROM_HOST = "MemcpyFromHost"


def find_placement(facts: Facts, provider: str) -> Placement:
    model = ModelSession(facts)
    has_cache = facts.signature.caches or facts.signature.static
    step = model.fitted(_DECODE if has_cache else _PROMPT).steps()[0]
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.open(provider, profile=Path(folder))
            forward_pass(model, step.past, step.new, can_share(model))()
        except (CannotRun, TooLarge) as error:
            raise InputError(f"{provider} cannot run {model.name}: {error}") from error
        assert model.session
        events = model.session.profile()
    nodes: dict[str, Counter[str]] = {}
    for event in events:
        if event["op_name"] not in (_TO_HOST, _FROM_HOST):
            nodes.setdefault(event["provider"], Counter())[event["op_name"]] += 1
    copies = Counter(event["op_name"] for event in events)
    by_provider = {name: dict(counts.most_common()) for name, counts in nodes.items()}
    return Placement(provider, by_provider, copies[_TO_HOST], copies[_FROM_HOST])
