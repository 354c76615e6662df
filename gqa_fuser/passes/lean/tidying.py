"""The pass for nodes that compute nothing: copies, casts to the same type, and constants."""

from __future__ import annotations

from gqa_fuser.errors import VerificationError
from gqa_fuser.facts.inference import Facts
from gqa_fuser.graph.edit import merged, with_initializers
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.options import Options
from gqa_fuser.passes.base import Pass, Subject
from gqa_fuser.passes.lean.reading import COPIES


class TidyPass(Pass):
    name = "tidy"

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.lean

    def rewrite(self) -> Model:
        facts = self.subject.facts
        copies = [node for scope in facts.index.main.walk() for node in scope.nodes if _is_a_copy(facts, node)]
        shadowed = facts.index.shadowed()
        copies = [node for node in copies if shadowed.isdisjoint((node.output.name, node.required(0).name))]
        model = merged(facts.index, copies, {node.output: node.required(0) for node in copies})
        model = with_initializers(model)
        return self.subject.model if model.proto == self.subject.model.proto else model

    def check(self, rewritten: Subject) -> None:
        """No value is computed in another way. The comparison of the whole model covers the rest."""
        if rewritten.model.interface != self.subject.model.interface:
            raise VerificationError("Removing copies changed the interface. This is a fault in gqa-fuser.")


def _is_a_copy(facts: Facts, node: Node) -> bool:
    if node.op not in COPIES or node.output.is_output:
        return False
    return node.op == "Identity" or facts[node.output].dtype == facts[node.required(0)].dtype != 0
