"""The pass: give the head only each row's last unpadded token."""

from __future__ import annotations

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tokenwise import varies_by_token
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.refusal import Refuse, attempt
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.transforms.last_token.check import verify_heads
from gqa_fuser.transforms.last_token.find import Head, find_heads
from gqa_fuser.transforms.last_token.rewrite import Selected, keep_last_token
from gqa_fuser.transforms.last_token.upstream import find_upstream
from gqa_fuser.transforms.regions import Region


class LastTokenPass(Rewrite):
    name = "last_token"

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return settings.options.last_token_logits

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        self._logits = facts.signature.logits
        self._regions: dict[Head, Region] = {}
        self._selections: dict[Head, list[Selected]] = {}
        if (facts[self._logits].shape or ())[1:2] == (1,):
            _require_the_right_token(facts)
            return
        _require_a_known_mask(facts)
        try:
            self._regions = {head: find_upstream(facts, head) for head in find_heads(facts, facts.signature.new)}
        except Refuse as refuse:
            raise UsageError(
                f"--last-token-logits found no linear layer that computes '{self._logits.name}' from each token alone: "
                f"{refuse.found}. Leave the option out."
            ) from refuse

    def rewrite(self) -> Model:
        if not self._regions:
            return self.decoder.model
        model, self._selections = keep_last_token(self.decoder.facts, self._regions)
        return model

    def check(self, rewritten: Decoder) -> None:
        if self._regions:
            verify_heads(self._selections, Evaluator(rewritten.facts))

    def summary(self) -> tuple[str, ...]:
        lines = [f"'{self._logits.name}' is [batch, 1, vocabulary], for each row's last unpadded token"]
        layers = max((sum(node.op == GQA for node in region.reads) for region in self._regions.values()), default=0)
        if layers:
            lines.append(f"Only that token goes through the last layers, which borrow their cache: {layers} of them")
        return tuple(lines)


def _require_the_right_token(facts: Facts) -> None:
    """For logits of one token. An exporter takes the last slot, padded or not. Only the mask can tell another."""
    signature = facts.signature
    if signature.mask is None or signature.new == 1:
        return
    with attempt("to find the head of the one token"):
        selections = [node for head in find_heads(facts, 1) for node in _selections_before(facts, head.hidden)]
        if selections and all(
            node.op == "Gather" and signature.mask in facts.reads(node.required(1)) for node in selections
        ):
            return
    raise UsageError(
        f"'{signature.logits.name}' has one token already, which is not chosen by the mask, so --last-token-logits "
        "cannot make it each row's last unpadded token. Leave the option out, or export with the logits of all tokens."
    )


def _selections_before(facts: Facts, hidden: Tensor) -> list[Node]:
    """The nodes at which the way to a tensor of one token leaves the tensors of all tokens."""
    found = []
    seen = {hidden.producer}
    pending = [hidden.producer]
    while pending:
        node = pending.pop()
        if node is None:
            continue
        inputs = node.reads[:1] if node.op == GQA else facts.data_inputs(node)
        if any(varies_by_token(facts, tensor) for tensor in inputs):
            found.append(node)
            continue
        earlier = {tensor.producer for tensor in inputs} - seen
        seen |= earlier
        pending += earlier
    return found


def _require_a_known_mask(facts: Facts) -> None:
    """Without a mask the last token is the last slot. That is wrong if the caller pads, and says so in some input."""
    signature = facts.signature
    for mask in signature.masks:
        has_other_columns = mask.input is not signature.mask or mask.keys != signature.total
        if mask.input in signature.scored and has_other_columns and signature.new != 1:
            raise UsageError(
                f"--last-token-logits has to know where the padding is, and '{mask.input.name}' does not have just "
                "one entry for each past and each new token. Leave that option out."
            )
    if signature.mask or signature.tokens is None:
        return
    for tensor, role in signature.roles.items():
        shape = facts[tensor].shape or ()
        could_be_positions = signature.caches and shape[1:] == (signature.new,)
        if role in (Role.UNUSED, Role.UNKNOWN) and len(shape) == 2 and not could_be_positions:
            raise UsageError(
                f"--last-token-logits has to know where the padding is, and the graph does not show what "
                f"'{tensor.name}' is for. If it is the mask, pass --role {tensor.name}=mask."
            )
