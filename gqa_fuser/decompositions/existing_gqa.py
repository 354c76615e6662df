"""What is known of a GroupQueryAttention node that a model has already."""

from __future__ import annotations

from dataclasses import dataclass

from gqa_fuser.graph.fusion import FusedLayer, Trait
from gqa_fuser.graph.index import Node
from gqa_fuser.runtime.gqa import Gqa, Lengths


@dataclass(frozen=True)
class ExistingGqa:
    """A GroupQueryAttention node that was expanded."""

    node: Node
    lengths: Lengths
    record: FusedLayer | None  # if gqa-fuser wrote it
    assertions: int  # how many its seqlens_k really passes
    binary: bool  # its seqlens_k counts the mask's values, so only 0 and 1 mean what it is read as

    @property
    def counts_mask(self) -> bool:
        """Whether the original reads only each row's sum off the mask, and so keeps each row's cache compact."""
        return self.lengths is Lengths.TOKENS if self.record is None else Trait.COUNTS_MASK in self.record.traits

    @property
    def takes_ragged_masks(self) -> bool:
        """Whether it serves a batch whose shorter rows end in zeros after a past, where an export would hide tokens."""
        form = self.record.form if self.record else None
        return self.counts_mask or bool(form and form.counted)

    @property
    def reads_one_position(self) -> bool:
        """Whether the CPU kernel takes a first prompt's positions to count on from the first, against the schema."""
        gqa = Gqa.read(self.node)
        return bool(gqa.do_rotary and gqa.position_ids and not gqa.query_seqlens)

    def was_guarded(self, code: str) -> bool:
        return self.record is not None and code in self.record.guards
