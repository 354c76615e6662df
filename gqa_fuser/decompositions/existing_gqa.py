"""What is known of a GroupQueryAttention node that a model has already."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.analysis.signature import Signature, StateKind
from gqa_fuser.graph.assertion import assertions_before, faults_of
from gqa_fuser.graph.fusion import FusedLayer, Trait
from gqa_fuser.graph.index import Node, Tensor
from gqa_fuser.runtime.gqa import Gqa, Lengths

_PADDED_TOKEN_GUARDS = frozenset({"no_padding", "causal_bias", "hidden_padding", "blind_tokens"})


def padded_token_guards(layer: FusedLayer, signature: Signature) -> set[str]:
    """The layer's guards that keep the values of padded tokens, which fusion changes, from reaching other tokens."""
    codes = set(_PADDED_TOKEN_GUARDS.intersection(layer.guards))
    is_for_the_window = layer.form and layer.form.window_cache and not signature.of_kind(StateKind.RECURRENT)
    return codes - {"no_padding"} if is_for_the_window else codes


@dataclass(frozen=True)
class ExistingGqa:
    """A GroupQueryAttention node that was decomposed."""

    node: Node
    lengths: Lengths
    record: FusedLayer | None  # None unless gqa-fuser wrote it
    assertions: int  # the number of guards that its seqlens_k really passes
    binary: bool  # its seqlens_k counts the mask's values, so only 0 and 1 mean what it is read as
    keeps_padded_tokens: bool = False  # its decomposition gives padded tokens the values that the export gave them

    @staticmethod
    def of(node: Node, lengths: Lengths, record: FusedLayer | None, binary: bool) -> ExistingGqa:
        return ExistingGqa(node, lengths, record, len(_assertions(node)), binary)

    @property
    def counts_mask(self) -> bool:
        """True if the original reads only each row's sum off the mask, and so keeps each row's cache compact."""
        return self.lengths is Lengths.TOKENS if self.record is None else Trait.COUNTS_MASK in self.record.traits

    @property
    def takes_ragged_masks(self) -> bool:
        """True if the node takes zeros at the end of a row for spare room, where an export would hide tokens."""
        form = self.record.form if self.record else None
        return self.counts_mask or bool(form and form.counted)

    @property
    def reads_one_position(self) -> bool:
        """True if the CPU kernel reads only the first of a prompt's position ids, and counts on from it."""
        gqa = Gqa.read(self.node)
        return bool(gqa.do_rotary and gqa.position_ids and not gqa.query_seqlens)

    @property
    def ignores_positions(self) -> bool:
        """True if the node numbers the tokens itself, and no guard checks that the export would have done the same."""
        fusion = self.node.scope.index.model.fusion
        is_unchecked = fusion is not None and fusion.restricts("positions") and not self.was_guarded("positions")
        return is_unchecked and bool(Gqa.read(self.node).do_rotary)

    def was_guarded(self, code: str) -> bool:
        return self.record is not None and code in self.record.guards

    def faults(self, code: str) -> Tensor | None:
        """The count of faults that the guard with this code tests. None if the node does not pass all its guards."""
        if self.record is None or code not in self.record.guards or self.assertions < len(self.record.guards):
            return None
        return faults_of(_assertions(self.node)[self.record.guards.index(code)])


def _assertions(node: Node) -> list[Node]:
    lengths = Gqa.read(node).seqlens_k
    return assertions_before(lengths) if lengths else []
