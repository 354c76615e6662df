"""A rotary table that is two stacked ones, which the graph alone does not show."""

from __future__ import annotations

from gqa_fuser.facts.inference import Facts
from gqa_fuser.files.config import Config
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Code, Refuse
from gqa_fuser.ort.gqa import Gqa

_STACKS_TABLES = "multiRotaryCacheConcatOffset"


def require_one_rotary_table(config: Config, facts: Facts) -> None:
    """Refuses every layer, since writing any of them for another target would drop the option that the others need."""
    offset = config.provider_option(_STACKS_TABLES)
    if offset and any(_rotates(node) for scope in facts.index.main.walk() for node in scope.originals()):
        raise Refuse(
            Code.OPERATOR_FORM,
            f"the model's rotary table is two stacked ones, and only the provider's option {_STACKS_TABLES} = "
            f"{offset} in genai_config.json switches between them (the builder's graph for the CPU has that switch)",
        )


def _rotates(node: Node) -> bool:
    return node.op == GQA and bool(Gqa.read(node).do_rotary)
