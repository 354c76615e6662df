"""The pass that adds shims, so that the fused model takes and gives what the original did.

One kind expands inputs that a caller may give once for the whole batch. The other converts the cache between the
original's layout and the kernel's. The pass follows all that work on layers, since those expect each layer to read and
write the model's cache directly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx import TensorProto

from gqa_fuser.analysis.declarations import declarations
from gqa_fuser.analysis.given_roles import input_roles
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.callers import Caller
from gqa_fuser.emit.guards import ViolationCounts, after_guards
from gqa_fuser.emit.reordering import counter, flattened, slot_rows, stable_order
from gqa_fuser.emit.shims import Shims
from gqa_fuser.files.validate import require_valid_rewrite
from gqa_fuser.graph.assertion import Assertions, guard_name
from gqa_fuser.graph.fusion import Shim, Trait
from gqa_fuser.graph.index import Node, Scope, Tensor
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.ops import GQA, RESHAPES
from gqa_fuser.ir.decoder import Decoder
from gqa_fuser.ir.passes import Effect, Rewrite
from gqa_fuser.ir.settings import Settings
from gqa_fuser.report import FuseReport, Restriction
from gqa_fuser.runtime.gqa import Gqa

TOKEN_INPUTS = Restriction(
    "token_inputs", "positions and token types must have one entry for each new token, or just one"
)
UNEXPANDED = Restriction(TOKEN_INPUTS.code, "positions and token types must have a row for each sequence", False)


class CallerPass(Rewrite):
    name = "caller"
    effect = Effect.NONE

    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        super().__init__(decoder, settings)
        facts = decoder.facts
        self._restored: dict[Scope, list[Node]] = {}
        for node in facts.index.nodes():
            # Shims that the model still has could not be taken out, so they are there already.
            if facts.fused.has(node, Trait.RESTORES_CACHE) and not decoder.fusion.shims:
                self._restored.setdefault(node.scope, []).append(node)
        self._token_inputs = _restriction(self._guards(), facts, settings.caller)

    def _guards(self) -> list[bool]:
        """Whether each layer may have guards. In a model with no layers, the one entry is for its token region."""
        fusion = self.decoder.fusion
        has_region = bool(fusion.selections or fusion.skips)
        return [bool(layer.form and layer.form.guard) for layer in fusion.layers] or [self.settings.guard] * has_region

    def rewrite(self) -> Model:
        facts = self.decoder.facts
        shims = Shims(facts, "caller")
        own = self.decoder.fusion
        if self._token_inputs == TOKEN_INPUTS:
            expand_rows(shims)
            own = replace(own, restrictions=tuple(dict.fromkeys((*own.restrictions, TOKEN_INPUTS))))
        for layers in self._restored.values():
            restore(shims, layers)
        if self._restored:  # the new nodes would hide which inputs are caches
            own = replace(own, inputs=own.inputs or input_roles(facts.signature))
        return shims.finish(own)

    def summary(self) -> tuple[str, ...]:
        if not any(kept_presents(node) for layers in self._restored.values() for node in layers):
            return ()
        return (
            "The cache is copied into the original's layout at every step, so that a caller may edit it. If yours "
            "only appends, --shared-buffer or a --layout saves those copies",
        )

    def report(self, report: FuseReport) -> FuseReport:
        return _with_restriction(super().report(report), self._token_inputs, self.settings.caller)


class RenewShimsPass(CallerPass):
    """Puts back the shims that the lossy passes took out. They are in the report already."""

    @classmethod
    def applies(cls, decoder: Decoder, settings: Settings) -> bool:
        return decoder.exact is not None

    def rewrite(self) -> Model:
        model = super().rewrite()
        require_valid_rewrite(model)
        return model

    def report(self, report: FuseReport) -> FuseReport:
        return report


def _restriction(guards: Sequence[bool], facts: Facts, caller: Caller) -> Restriction | None:
    """The restriction on inputs that have an entry for each new token. They are expanded only if it is enforced."""
    if not guards or not token_inputs(facts):
        return None
    return TOKEN_INPUTS if all(guards) and (caller.is_unknown or not caller.counts_mask) else UNEXPANDED


def with_token_inputs(report: FuseReport, facts: Facts, caller: Caller) -> FuseReport:
    """The report of `inspect`, with the restriction that this pass would add."""
    guards = [layer.form.guard for layer in report.layers if layer.form]
    return _with_restriction(report, _restriction(guards, facts, caller), caller)


def _with_restriction(report: FuseReport, found: Restriction | None, caller: Caller) -> FuseReport:
    if found is None:
        return report
    others = [each for each in report.restrictions if each.code != found.code]
    kept = (*report.kept_by_consumer, found.code) if found.code in caller.keeps else report.kept_by_consumer
    return replace(report, restrictions=(*others, found), kept_by_consumer=tuple(dict.fromkeys(kept)))


def token_inputs(facts: Facts) -> dict[Tensor, int]:
    """The inputs with an entry for each new token, such as positions, each with its batch axis.

    Most exports broadcast them, and transformers makes positions of [1, tokens] by default. The fused nodes index and
    move tokens by row, so such an input is expanded first.
    """
    signature = facts.signature
    if signature.tokens is None or signature.front:
        return {}
    found = {}
    declared = declarations(facts.index)
    for tensor, role in signature.roles.items():
        dims = facts[tensor].shape or ()
        axis = len(dims) - 2 if role is Role.POSITIONS else 0
        is_by_token = dims[axis : axis + 2] == (signature.batch, signature.new)
        # The sizes of an unknown input may be a guess, unless it is declared as the tokens are.
        is_alike = role is Role.UNKNOWN and declared[tensor].dims[:2] == declared[signature.tokens].dims[:2]
        is_open = any(not isinstance(size, int) for size in declared[tensor].dims[axis : axis + 2])
        is_named = None not in declared[tensor].dims[:2]
        if (
            is_by_token
            and is_open
            and tensor is not signature.tokens
            and (role is Role.POSITIONS or (is_alike and is_named))
        ):
            found[tensor] = axis
    return found


def expand_rows(shims: Shims) -> None:
    """Expand each token input to [batch, new].

    A length other than 1 or the number of new tokens raises, since the original may have sliced such an input.
    """
    facts = shims.facts
    main = facts.index.main
    inputs = shims.inputs(main)
    b = inputs.b
    counts = ViolationCounts(inputs)
    assertions = Assertions(b)
    for tensor, axis in token_inputs(facts).items():
        width = inputs.axis(tensor, axis + 1)
        faults = counts.both(counts.unequal(width, counts.new), counts.unequal(width, 1))
        sizes = inputs.shape([facts.signature.batch, facts.signature.new, *[1] * (len(facts[tensor].dims) - axis - 2)])
        shape = assertions.check(b.argument(sizes), faults, guard_name(TOKEN_INPUTS.code, TOKEN_INPUTS.message))
        readers = [node for scope in main.walk() for node in scope.originals() if tensor in node.inputs]
        b.node("Expand", [tensor, shape], [shims.before(readers, tensor, main)])


def kept_presents(node: Node) -> list[tuple[int, Tensor]]:
    """The node's presents that anything but a KV reader takes, each with 0 for the keys and 1 for the values."""
    presents = [(side, present) for side, present in enumerate(node.outputs[1:3]) if present]
    return [(side, each) for side, each in presents if each.is_output or len(_kv_readers(each)) < len(each.consumers)]


def _kv_readers(present: Tensor) -> list[Node]:
    return [node for node in present.consumers if node.op == GQA]


def _restore_order(shims: Shims, layers: Sequence[Node]) -> None:
    """Convert the cache around layers of one scope, whose kernel keeps each row's tokens at its front.

    Each past is compacted by the mask of this step, whatever happened to it before. Each present is spread out again,
    with the row's first token in the padded slots, where some kernels leave values that are not finite.
    """
    scope = layers[0].scope
    inputs = shims.inputs(scope)
    b = inputs.b
    operators = {node: Gqa.read(node) for node in layers}
    first = operators[layers[0]].past_key
    assert first
    length = inputs.axis(first, 2)
    longest = b.op("Where", b.op("Less", length, inputs.width), inputs.width, length)
    batch = inputs.size(inputs.signature.batch)
    spare = b.concat([inputs.axis(inputs.signature.mask, 0), b.op("Sub", longest, inputs.width)], axis=0)
    spare_bn = b.op("Expand", 0, spare)  # the slots of a shared buffer that the mask does not reach
    # Waiting for the guards lets those name the cause of a wrong call.
    ones_bm = after_guards(inputs, b.concat([inputs.ones_bt, spare_bn], axis=1), layers)
    order_bp = b.op("Slice", stable_order(b, ones_bm, counter(b, longest)), [0], length, [1])
    sources_bp = b.op("Where", b.op("Less", order_bp, length), order_bp, 0)
    places_bm = b.op("Mul", b.op("Sub", b.op("CumSum", ones_bm, 1), 1), ones_bm)

    def rows(slots_bt: str, heads: int, own_length: str) -> str:
        """The rows of these slots, in a shape that is taken from the cache's, so that the result's can be derived."""
        return b.op(
            "Reshape",
            slot_rows(inputs, slots_bt, heads, own_length),
            b.op("Concat", batch, [heads], own_length, axis=0),
        )

    readers: dict[Tensor, list[Node]] = {}
    for node, gqa in operators.items():
        for past in filter(None, (gqa.past_key, gqa.past_value)):
            is_shared = past.producer is not None and past.producer.op == GQA
            if not is_shared and inputs.past != 0:
                readers.setdefault(past, []).append(node)
    for past, nodes in readers.items():
        rows_bgp = rows(sources_bp, operators[nodes[0]].kv_num_heads, length)
        b.node("Gather", [flattened(b, past), rows_bgp], [shims.before(nodes, past, scope)])

    kernels_length = ""
    for node, gqa in operators.items():
        for _, present in kept_presents(node):
            compact = shims.after(present, _kv_readers(present))
            kernels_length = kernels_length or b.op("Gather", b.op("Shape", compact), [2])
            rows_bgm = rows(places_bm, gqa.kv_num_heads, kernels_length)
            b.node("Gather", [flattened(b, compact), rows_bgm], [present.name])


def _restore_later_slots(shims: Shims, node: Node) -> None:
    """Keep a static cache's slots after the new tokens. The kernel clears them, so only its new rows are taken."""
    inputs = shims.inputs(node.scope)
    b = inputs.b
    gqa = Gqa.read(node)
    pasts = (gqa.past_key, gqa.past_value)
    firsts_b = b.op("Sub", b.cast(gqa.seqlens_k, TensorProto.INT64), inputs.size(inputs.signature.new - 1))
    slots_bs = b.op("Add", b.op("Reshape", firsts_b, [-1, 1]), inputs.counter_s)
    for side, present in kept_presents(node):
        past = pasts[side]
        rows_bgs = slot_rows(inputs, slots_bs, gqa.kv_num_heads, inputs.axis(past, 2))
        new_bgsd = b.op("Gather", flattened(b, shims.after(present, _kv_readers(present))), rows_bgs)
        written = b.op("ScatterND", flattened(b, past), b.along("Unsqueeze", rows_bgs, [3]), new_bgsd)
        b.node("Reshape", [written, b.op("Shape", past)], [present.name])


def find_restoring(facts: Facts) -> Iterator[Shim]:
    """The shims that `_restore_order` made, whatever their tensors are called now."""
    for node in facts.fused.layers:
        if not facts.fused.has(node, Trait.RESTORES_CACHE) or facts.fused.has(node, Trait.STATIC):
            continue
        gqa = Gqa.read(node)
        for past in filter(None, (gqa.past_key, gqa.past_value)):
            if source := _gathered_from(facts, past.producer):
                yield Shim(node.scope.branch, source.name, past.name, keeps_result=False)
        for _, present in kept_presents(node):
            readers = [reader for each in present.consumers if each.op in RESHAPES for reader in each.output.consumers]
            for reader in (reader for reader in readers if _gathered_from(facts, reader) is present):
                yield Shim(node.scope.branch, present.name, reader.output.name, keeps_result=True)


def _gathered_from(facts: Facts, node: Node | None) -> Tensor | None:
    """If the node gathers a tensor's rows in an order that the mask gives, return that tensor."""
    if node is None or node.op != "Gather" or facts.signature.mask not in facts.reads(node.required(1)):
        return None
    flattening = node.required(0).producer
    return flattening.required(0) if flattening and flattening.op in RESHAPES else None


def restore(shims: Shims, layers: Sequence[Node]) -> None:
    """Add the shims that give the caller the original's cache layout, for these layers of one scope."""
    fused = shims.facts.fused
    compact = [node for node in layers if not fused.has(node, Trait.STATIC)]
    if compact:
        _restore_order(shims, compact)
    for node in (node for node in layers if node not in compact):
        _restore_later_slots(shims, node)
