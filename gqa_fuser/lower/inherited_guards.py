"""Report the guards that a model has kept from an earlier run, although its new form does not need them."""

from __future__ import annotations

import re

from gqa_fuser.graph.weights import graphs_in
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Pass
from gqa_fuser.lower.restrictions import RESTRICTIONS
from gqa_fuser.report import Restriction

# A guard's name is the message of its error. It may have got a number, to be unique.
_GUARD_NAME = re.compile(r"(?:gqa-fuser guard )?\[(\w+)\]: (.*?)\.?(?:_\d+)*")


class InheritedGuardsPass(Pass):
    """The names only add to the report. Nothing that the model computes depends on them."""

    def run(self) -> Decoder:
        main = self.decoder.model.proto.graph
        listed = self.decoder.report.restrictions
        unlisted = {rule.code for rule in RESTRICTIONS} - {each.code for each in listed}
        names = [str(node.name) for graph in (main, *graphs_in(main.node)) for node in graph.node]
        found = {match[1]: match[2] for match in map(_GUARD_NAME.fullmatch, names) if match and match[1] in unlisted}
        return self.decoder.reporting(restrictions=(*listed, *(Restriction(*each) for each in found.items())))
