"""Check a model's inputs and logits against what onnxruntime-genai's Generator feeds and reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import TensorProto

from gqa_fuser.analysis.declarations import Declaration, Dim, declaration
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.input_report import written_size
from gqa_fuser.analysis.main_output import weight_behind
from gqa_fuser.analysis.signature import Role
from gqa_fuser.analysis.tensor_info import HALVES, INTEGERS, Shape
from gqa_fuser.errors import UsageError
from gqa_fuser.graph.index import Index, Tensor
from gqa_fuser.graph.ops import MS
from gqa_fuser.layouts.job import LayoutJob

PLANES = 3  # the planes of M-RoPE positions: an image's time, rows and columns

_KEEP_COUNT = "num_logits_to_keep"
_KEEP_COUNT_ALIAS = "onnx::Neg_"  # how TorchScript's name for that input starts
_LOGITS_TYPES = HALVES | {TensorProto.FLOAT}  # genai reads any other as float32
_LOGITS_RANK = 3
_DYNAMIC_AXES = "Export it with dynamic batch, sequence and cache axes"
_LOOKUPS = ("Gather", MS + "GatherBlockQuantized")
_SAME_VALUES = ("Cast", "Identity", "Reshape")
_UNFED_ROLES = {
    Role.EMBEDDINGS: "it gives a decoder token ids, not embeddings",
    Role.BRANCH: "it does not choose the branch of a merged decoder",
    Role.SLOTS: "it passes positions as [batch, tokens], and no cache positions",
    Role.SCORE_MASK: "its mask is [batch, tokens], with no axis for the queries",
    Role.ENCODER_STATES: "it runs no encoder for a text decoder",
    Role.ENCODER_MASK: "it runs no encoder for a text decoder",
}


def refusal(cause: str, advice: str = "Export a text decoder with past") -> UsageError:
    return UsageError(f"onnxruntime-genai {cause}. {advice}, or give an output that ends in .onnx and no --layout.")


def type_name(dtype: int) -> str:
    return "float32" if dtype == TensorProto.FLOAT else str(TensorProto.DataType.Name(dtype)).lower()


def shown(shape: Shape) -> str:
    if not shape:
        return "of an unknown shape"
    sizes = ["?" if size is None else str(written_size(size)) for size in shape]
    return f"[{', '.join(sizes)}]"


@dataclass(frozen=True)
class FedNames:
    """The model's own names for the inputs that genai feeds, keyed by their usual names, and for the logits."""

    inputs: Mapping[str, str]
    logits: str


class DrivenModel:
    """The fused model as genai drives it. The constructor raises UsageError if genai cannot."""

    def __init__(self, job: LayoutJob, fed: FedNames) -> None:
        self.fed = fed
        self.index = Index(job.model)
        self._facts = job.facts
        self._keeps_last_token = job.options.last_token_logits
        graph = job.model.proto.graph
        self.declared = {value.name: declaration(value) for value in (*graph.output, *graph.input)}
        for usual, name in fed.inputs.items():
            self._check_input(usual, name)
        self._check_same_type()
        self._check_keep_counts()
        self._check_logits()

    # The inputs

    def _check_input(self, usual: str, name: str) -> None:
        own = self.declared[name]
        if own.dtype not in INTEGERS:
            cause = f"feeds {usual} as int32 or int64, and '{name}' is {type_name(own.dtype)}"
            raise refusal(cause, "Export it as int64")
        if own.shape is None:
            return
        if len(own.shape) != 2 and not (usual == "position_ids" and self.has_planes):
            planes = f" or [{PLANES}, batch, tokens]" if usual == "position_ids" else ""
            raise refusal(
                f"feeds {usual} as [batch, tokens]{planes}, and '{name}' is {list(own.shape)}", "Export it so"
            )
        *_, batch, tokens = own.shape
        if isinstance(tokens, int):
            cause = f"feeds a whole prompt and then one token at a time, and '{name}' is fixed at a length of {tokens}"
            raise refusal(cause, _DYNAMIC_AXES)
        require_any_batch(name, batch)

    @property
    def has_planes(self) -> bool:
        dims = self._dims("position_ids")
        return len(dims) == 3 and (dims[0] == PLANES or not isinstance(dims[0], int))

    def _dims(self, usual: str) -> tuple[Dim, ...]:
        name = self.fed.inputs.get(usual)
        return self.declared[name].dims if name else ()

    def _check_same_type(self) -> None:
        names = [self.fed.inputs[usual] for usual in ("attention_mask", "position_ids") if usual in self.fed.inputs]
        if len({self.declared[name].dtype for name in names}) > 1:
            found = " and ".join(f"'{name}' is {type_name(self.declared[name].dtype)}" for name in names)
            raise refusal(f"feeds the mask and the positions in one type, and {found}", "Export both as int64")

    @cached_property
    def _keep_counts(self) -> list[Tensor]:
        """The inputs that genai takes for the number of tokens to give logits for. It feeds them [0]."""
        others = [tensor for tensor in self._facts.index.main.inputs if tensor.name not in self.fed.inputs.values()]
        return [tensor for tensor in others if tensor.name == _KEEP_COUNT or tensor.name.startswith(_KEEP_COUNT_ALIAS)]

    def _check_keep_counts(self) -> None:
        for tensor in self._keep_counts:
            own = self.declared[tensor.name]
            is_one_number = len(own.dims) <= 1 and all(dim == 1 or not isinstance(dim, int) for dim in own.dims)
            if own.dtype != TensorProto.INT64 or not is_one_number:
                found = f"{type_name(own.dtype)} {list(own.dims)}"
                raise refusal(f"feeds '{tensor.name}' as int64 [1], and it is {found}", "Export it so")

    def require_all_fed(self, caches: Mapping[str, str]) -> None:
        """Raise if the model reads an input that genai does not feed. An input that nothing reads need not be fed."""
        fed = {*self.fed.inputs.values(), *caches.values(), *(tensor.name for tensor in self._keep_counts)}
        for tensor in self.index.main.inputs:
            if tensor.name not in fed and (tensor.consumers or tensor.is_output):
                raise self._unfed(tensor.name)
        if "input_ids" not in self.fed.inputs:
            raise refusal("feeds token ids, and the graph shows no input for them", "State it with --role INPUT=tokens")

    def _unfed(self, name: str) -> UsageError:
        role = self._facts.signature.roles[self._facts.index.main.tensors[name]]
        if role in _UNFED_ROLES:
            return refusal(f"cannot feed the input '{name}': {_UNFED_ROLES[role]}")
        return refusal(
            f"cannot feed the input '{name}': it feeds ids, a mask, positions, a cache and {_KEEP_COUNT}",
            "If it is one of the first three, state that with --role. If not, export without it",
        )

    @property
    def takes_one_row(self) -> bool:
        batches = [self._dims(usual)[-2:-1] for usual in self.fed.inputs]
        batches += [self.declared[past.name].dims[:1] for past in self._facts.signature.caches]
        return (1,) in batches

    @property
    def position_rows(self) -> int | None:
        """The number of rows of the table that the positions index, such as learned position embeddings."""
        table = self._table_of("position_ids")
        return table[0] if table else None

    def _table_of(self, usual: str) -> list[int] | None:
        """The shape of the constant whose rows that input selects."""
        name = self.fed.inputs.get(usual)
        pending = [self._facts.index.main.tensors[name]] if name else []
        while pending:
            tensor = pending.pop()
            for node in tensor.consumers:
                if node.op in _SAME_VALUES and node.input(0) is tensor:
                    pending.append(node.output)
                elif node.op in _LOOKUPS and node.input(1) is tensor and not node.get("axis", 0):
                    table = self._facts[node.required(0)].dims
                    sizes = [size for size in table if isinstance(size, int)]
                    if len(sizes) == len(table) == 2 and weight_behind(node.required(0)) is not None:
                        return sizes
        return None

    # The logits

    @property
    def _declared_logits(self) -> Declaration:
        return self.declared[self.fed.logits]

    @cached_property
    def _logits_shape(self) -> Shape:
        """The shape of the logits under genai's feeds.

        A size that cannot be derived is the declared number, or None.
        """
        facts = self._with_keep_counts() if self._keep_counts else self._facts
        numbers = tuple(dim if isinstance(dim, int) else None for dim in self._declared_logits.dims)
        shape = facts[facts.index.main.tensors[self.fed.logits]].shape
        if shape is None or len(shape) != len(numbers):
            return shape or numbers
        return tuple(number if size is None else size for size, number in zip(shape, numbers, strict=True))

    def _with_keep_counts(self) -> Facts:
        signature = self._facts.signature
        infos = dict(signature.infos)
        for tensor in self._keep_counts:
            shape = (1,) * len(self.declared[tensor.name].dims)
            infos[tensor] = infos[tensor]._replace(shape=shape, values=(0,))
        return Facts(self._facts.index, replace(signature, infos=infos), optimistic=True)

    def _check_logits(self) -> None:
        name = self.fed.logits
        dtype = self._declared_logits.dtype
        if dtype not in _LOGITS_TYPES:
            cause = f"reads logits of float32, float16 or bfloat16, and '{name}' is {type_name(dtype)}"
            raise refusal(cause, "Export the logits in one of those")
        if not self._has_the_usual_axes():
            cause = f"reads logits of [batch, tokens or 1, vocabulary], and '{name}' is {shown(self._logits_shape)}"
            raise refusal(cause, "Export the logits in that shape")
        counts = [tensor for tensor in self._keep_counts if self.index.main.tensors[tensor.name].consumers]
        if counts and self._logits_shape[1] not in (1, self._facts.signature.new):
            cause = f"feeds 0 as '{counts[0].name}', and the graph does not show that this keeps every token's logits"
            raise refusal(cause, "Export without that input")
        table = self._table_of("input_ids")
        if table and table[0] != self.vocabulary == table[1]:
            raise refusal(
                f"needs logits, and '{name}' is as wide as the hidden state", "Export the model with its head"
            )

    def _has_the_usual_axes(self) -> bool:
        signature = self._facts.signature
        if len(self._logits_shape) != _LOGITS_RANK:
            return False
        batch, tokens, width = self._logits_shape
        is_by_row = batch in (None, signature.batch) or (batch == 1 and self.takes_one_row)
        return is_by_row and tokens in (None, 1, signature.new) and isinstance(width, int)

    @property
    def vocabulary(self) -> int:
        return int(self._logits_shape[-1])

    @property
    def has_one_token(self) -> bool:
        """Whether the logits are those of one token for each row."""
        return self._keeps_last_token or self._logits_shape[1] == 1

    @property
    def picks_the_last_slot(self) -> bool:
        """True if the logits are those of one token that is chosen without the mask, and so may be padding."""
        if self._keeps_last_token or not self.has_one_token:
            return False
        return not self._is_chosen_by_the_mask()

    def _is_chosen_by_the_mask(self) -> bool:
        facts = self._facts
        lookups = [node for node in facts.index.nodes() if node.op.startswith("Gather") and facts.data_inputs(node)]
        return any(facts.signature.mask in facts.reads(node.required(1)) for node in lookups)


def require_any_batch(name: str, batch: Dim) -> None:
    if isinstance(batch, int) and batch != 1:
        raise refusal(f"feeds one row for each prompt, and '{name}' is fixed at a batch of {batch}", _DYNAMIC_AXES)
