"""A rotary table, from the graph's own angles. It is evaluated a piece at a time, so memory does not grow with it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Tensor
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.graph.weights import Array, Blob, Computed, Spooled, numpy_type
from gqa_fuser.ir.block import AttentionBlock, Selection
from gqa_fuser.probe.cut import Cut, Mode
from gqa_fuser.probe.evaluate import Evaluator
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.runtime.session import CannotRun

PIECE_ROWS = 2**14
_SAME_ROW = 1e-2  # absolute: above a rounding in half precision, and far below what another position gives


@dataclass(frozen=True)
class Table:
    shape: tuple[int, int]
    blob: Blob
    digest: bytes


def evaluate_table(
    evaluator: Evaluator,
    block: AttentionBlock,
    selection: Selection,
    signs: Sequence[int],
    rows: int,
    chosen: Mapping[Tensor, Array] | None = None,
) -> Table:
    """table[position] = signs * the selection, for that token of a plain prompt. `chosen` is one side of a switch."""
    angles = _TableRows(evaluator, block, selection, rows, chosen or {})
    ways = {"in one prompt": angles.at_once}
    if rows > PIECE_ROWS:
        ways = {"in steps": angles.in_steps, "from the positions": angles.from_positions, **ways}
    for name, way in ways.items():
        with attempt(f"to evaluate the rotary table {name}") as outcome:
            pieces = (_encoded(piece, signs, block.dtype) for piece in _joined(way()))
            return _collected(pieces, (rows, len(signs)))
    raise UsageError(
        f"A rotary table of {rows:,} positions cannot be made: {outcome.reason}. Pass a smaller --max-positions."
    )


class _TableRows:
    """Ways to evaluate a table in pieces of [tokens, pairs]. Each piece starts with the last row of the one before."""

    def __init__(
        self,
        evaluator: Evaluator,
        block: AttentionBlock,
        selection: Selection,
        rows: int,
        chosen: Mapping[Tensor, Array],
    ) -> None:
        self._chosen = chosen
        self._evaluator = evaluator
        self._block = block
        self._selection = selection
        self._rows = rows
        self._whole = self._cut([selection.tensor])

    def at_once(self) -> Iterator[Array]:
        yield self._piece(self._whole, self._rows, 0, {})

    def in_steps(self) -> Iterator[Array]:
        """Evaluates the pieces as a caller would feed a long prompt in chunks."""
        if isinstance(self._block.past, int):
            raise Refuse(Code.NO_MATCH, "the layer has no cache that grows")
        for span in self._spans():
            yield self._piece(self._whole, len(span), span.start, {})

    def from_positions(self) -> Iterator[Array]:
        """Evaluates the tensors with one number a token for the whole prompt, and only the rest in pieces."""
        narrow = self._narrow_tensors()
        if not narrow:
            raise Refuse(Code.NO_MATCH, "no tensor holds the positions")
        _, values = self._run(self._cut(narrow), self._rows, 0, {})
        rest = self._cut([self._selection.tensor], narrow)
        for span in self._spans():
            parts = [value.take(span, value.shape.index(self._rows)) for value in values]
            yield self._piece(rest, len(span), 0, dict(zip(narrow, parts, strict=True)))

    def _spans(self) -> Iterator[range]:
        for start in range(0, self._rows - 1, PIECE_ROWS):
            yield range(start, min(start + PIECE_ROWS + 1, self._rows))

    def _narrow_tensors(self) -> list[Tensor]:
        """The last tensors on the way to the angles that have one number for each token."""
        cut = self._whole
        needed = {self._selection.tensor}
        narrow = []
        for node in reversed(cut.nodes):
            if any(output in needed and not self._is_narrow(output) for output in node.outputs if output):
                needed.update(filter(None, (*cut.inputs_of(node), *node.implicit_inputs)))
        for tensor in cut.names:
            if tensor in needed and self._is_narrow(tensor):
                narrow.append(tensor)
        return narrow

    def _is_narrow(self, tensor: Tensor) -> bool:
        signature = self._evaluator.facts.signature
        shape = self._whole.info(tensor).shape or ()
        return [size for size in shape if size not in (1, signature.batch)] == [signature.new]

    def _cut(self, outputs: Sequence[Tensor], free: Sequence[Tensor] = ()) -> Cut:
        mode = Mode(faithful=False, widened=self._block.dtype == TensorProto.BFLOAT16)
        return self._evaluator.unaudited_cut(self._block.scope, outputs, [*free, *self._chosen], mode)

    def _run(self, cut: Cut, new: int, past: int, given: Mapping[Tensor, Array]) -> tuple[Step, list[Array]]:
        try:
            step = self._evaluator.step(1, new, past)
            return step, self._evaluator.run(cut, step, {**self._chosen, **given})
        except TooLarge as error:
            found = "the angles of all positions are computed at once, which is over gqa-fuser's memory limit"
            raise Refuse(Code.NO_MATCH, found) from error
        except CannotRun as error:
            raise Refuse(Code.NO_MATCH, "the graph cannot compute rotary angles for so many") from error

    def _piece(self, cut: Cut, new: int, past: int, given: Mapping[Tensor, Array]) -> Array:
        step, results = self._run(cut, new, past, given)
        arrangement = self._selection.arrangement
        batch = step.batch if arrangement.batched else 1
        if results[0].size != batch * new * arrangement.width:
            raise Refuse(Code.NO_MATCH, "the graph's own table is shorter")
        first_row_sc: Array = arrangement.tokens(results[0], step.batch)[0]
        return first_row_sc.take(self._selection.columns, axis=1)


def _joined(pieces: Iterator[Array]) -> Iterator[Array]:
    """Joins the pieces. The rows that are there twice show that each piece goes on where the one before it ended."""
    piece = next(pieces)
    yield piece
    for following in pieces:
        if not np.allclose(piece[-1], following[0], rtol=0, atol=_SAME_ROW):
            raise Refuse(Code.NO_MATCH, "a piece does not go on from the one before it")
        piece = following
        yield piece[1:]


def _encoded(piece: Array, signs: Sequence[int], dtype: int) -> bytes:
    signed: Array = piece * np.array(signs, piece.dtype)
    return signed.astype(numpy_type(dtype), copy=False).tobytes()


def _collected(pieces: Iterable[bytes], shape: tuple[int, int]) -> Table:
    blob: Blob
    if shape[0] > PIECE_ROWS:
        blob = Spooled(pieces)
    else:
        data = b"".join(pieces)
        blob = Computed(lambda: data, len(data))
    digest = hashlib.sha256()
    for piece in blob.pieces():
        digest.update(piece)
    return Table(shape, blob, digest.digest())
