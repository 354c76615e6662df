"""The pass.

The WebGPU plugin acts as if it kept one shader for all And nodes whose inputs have the same ranks, whichever input is
broadcast along the last axis. The node that runs first spoils the others, in every session of the process.
"""

from __future__ import annotations

from onnx import TensorProto

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.build import Builder
from gqa_fuser.graph.edit import splice
from gqa_fuser.graph.index import Node
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.runtime.targets import Feature


class WebGpuAndPass(Rewrite):
    name = "logic"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return spoils_ands(settings)

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        self._nodes = stretched_ands(decoder.facts)

    def rewrite(self) -> Model:
        index = self.decoder.facts.index
        additions = {}
        for number, scope in enumerate(dict.fromkeys(node.scope for node in self._nodes)):
            b = Builder(index.model.opset, index.names, f"gqa_fuser/logic_{number}")
            for node in (node for node in self._nodes if node.scope is scope):
                product = b.op("Mul", *(b.cast(node.required(slot), TensorProto.FLOAT) for slot in (0, 1)))
                b.node("Cast", [product], [node.output.name], to=TensorProto.BOOL)
            additions[scope] = b.finish()
        return splice(index, additions) if additions else self.decoder.model

    def check(self, rewritten: Decoder) -> None:
        """The comparison of the whole model covers the values."""
        if left := stretched_ands(rewritten.facts):
            raise VerificationError(f"The node '{left[0].label}' is still an And. This is a fault in gqa-fuser.")

    def summary(self) -> tuple[str, ...]:
        count = len(self._nodes)
        return (f"A product for each And that the target may get wrong: {count}",) if count else ()


def spoils_ands(settings: Settings) -> bool:
    kernel = settings.kernel
    return any(each.target.features[Feature.STRETCHED_AND].status == "wrong" for each in (kernel, *kernel.devices))


def stretched_ands(facts: Facts) -> list[Node]:
    """Those whose inputs are not known to be scalars, or as long as each other on the last axis."""
    return [node for node in facts.index.nodes() if node.op == "And" and _may_stretch(facts, node)]


def _may_stretch(facts: Facts, node: Node) -> bool:
    first, second = (facts[node.required(slot)].shape for slot in (0, 1))
    if () in (first, second):
        return False
    return not first or not second or first[-1] is None or first[-1] != second[-1]
