"""Run each rewritten layer against the original one.

Both are cut out of their graphs between the same tensors, so only one layer's weights are in memory at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from gqa_fuser.errors import VerificationError
from gqa_fuser.graph.index import Scope, Tensor
from gqa_fuser.graph.ops import GQA
from gqa_fuser.graph.weights import Array, numpy_type
from gqa_fuser.ort import session
from gqa_fuser.passes.attention.block import Arrangement, AttentionBlock
from gqa_fuser.passes.attention.lower.plan import Plan
from gqa_fuser.probe.cut import Mode
from gqa_fuser.probe.evaluate import CannotLoad, CannotRun, Evaluator
from gqa_fuser.probe.step import Step, TooLarge
from gqa_fuser.report import Restriction
from gqa_fuser.verification.generate import VOCABULARY, Player, States, differences, is_finite, token_errors
from gqa_fuser.verification.scripts import SCRIPTS, Script, far_script

# The largest difference in a layer's output, relative to its largest value.
TOLERANCES: dict[int, float] = {TensorProto.FLOAT: 5e-4, TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 1e-2}
_FAR_ELEMENTS = 2**21  # of repeated keys, in the run that checks far positions


class LayerVerifier:
    def __init__(self, original: Evaluator, fused: Evaluator) -> None:
        self._original, self._fused = original, fused
        self._scopes = {scope.path: scope for scope in fused.facts.index.main.walk()}
        self._passed: set[object] = set()
        self._tables: dict[int, Array] = {}
        self.remarks: dict[str, None] = {}

    def verify(self, plan: Plan, restrictions: Sequence[Restriction], shared_buffer: bool) -> float:
        """The largest error. Raises VerificationError if it is too large."""
        dtype = plan.block.dtype
        if dtype == TensorProto.BFLOAT16:
            self.remarks["in float32, since the CPU provider has no bfloat16 kernels"] = None
        try:
            return self._compare(plan, restrictions, shared_buffer, widened=dtype == TensorProto.BFLOAT16)
        except VerificationError:
            if dtype != TensorProto.FLOAT16:
                raise
        # With large scores, float16 rounding alone flips which key wins. A wrong rewrite fails in float32 too.
        self.remarks["in float32 where float16 rounding hid the result"] = None
        return self._compare(plan, restrictions, shared_buffer, widened=True)

    def _compare(self, plan: Plan, restrictions: Sequence[Restriction], shared_buffer: bool, widened: bool) -> float:
        block = plan.block
        faithful = not (block.existing and block.existing.input(14))
        if plan.form.qk_norm or not faithful:
            self.remarks["with the definition of the operator's Q/K norm, which the CPU provider lacks"] = None
        frontier = _frontier(self._original, plan)
        before = _Side(self._original, block.scope, plan, frontier, Mode(faithful, widened), self._tables)
        after = _Side(self._fused, self._scopes[block.scope.path], plan, frontier, Mode(True, widened), self._tables)
        if not any(node.op == GQA for node in after.cut.nodes):
            raise VerificationError(f"The layer at '{block.label}' was not replaced. This is a fault in gqa-fuser.")
        # A layer that is the same graph as one that passed differs only in its weights, which one script checks.
        twin = (before.cut.key, after.cut.key, *(before.cut.info(tensor).shape for tensor in before.cut.fed))
        scripts = [SCRIPTS[0]] if twin in self._passed else [*SCRIPTS, *self._far_scripts(plan)]
        if block.compacts and _may_count_padding(block):  # which a row that is run alone cannot show
            scripts = [script for script in scripts if not script.has_gaps]
        enforced = {each.code for each in restrictions if each.enforced}
        if not plan.form.query_seqlens:  # the CPU provider raises, whatever the target does
            enforced.add("batch_chunk")
        errors = []
        for script in scripts:
            script = self._fitted(script, plan)
            unguarded = {each.code for each in restrictions} - enforced
            short = script.length + script.shift <= (plan.form.max_positions or math.inf)
            risks = set(script.may_raise) - ({"max_positions"} if short else set())
            if not risks & unguarded and (shared_buffer or not script.shared):
                errors.append(self._play(plan, script, before, after, may_raise=bool(risks & enforced)))
        before.cut.loaded.clear()
        after.cut.loaded.clear()
        if not (found := [error for error in errors if error is not None]):
            raise VerificationError(
                f"The layer at '{block.label}' cannot be verified: {before.problem or after.problem}. "
                "Check that the original runs in onnxruntime."
            )
        self._passed.add(twin)
        return max(found)

    def _fitted(self, script: Script, plan: Plan) -> Script:
        signature, block = self._original.facts.signature, plan.block
        script = script.fitted(signature.batch, signature.new, self._original.facts.past(block.scope))
        if not block.mask.padded:
            script = replace(script, prompt=tuple("1" * len(row) for row in script.prompt))
        if script.is_padded and (block.mask.single_token or script.cached):
            script = replace(script, may_raise=(*script.may_raise, "right_padding"))
        if (rows := plan.form.max_positions) and rows < script.length and script.name == SCRIPTS[0].name:
            script = replace(script, prompt=tuple(row[:rows] for row in script.prompt), chunks=(), shift=0)
        return script

    def _far_scripts(self, plan: Plan) -> Iterator[Script]:
        block, rows = plan.block, plan.form.max_positions
        longest = _FAR_ELEMENTS // (block.heads * block.head_size)
        if block.mask.window:
            yield far_script(block.mask.window + 2)
        if block.rotary or block.mask.bias:
            yield far_script(max(min(longest, (rows or 4200) - 2), 0))
        if block.rotary and not plan.form.do_rotary:
            yield Script("far positions", ("111",), (1,), positions="shifted", shift=max((rows or 40000) - 4, 0))

    def _play(self, plan: Plan, script: Script, before: _Side, after: _Side, may_raise: bool) -> float | None:
        """None if there is nothing to compare."""
        block, steps = plan.block, script.steps(before.player.one_by_one)
        where = f"the layer at '{block.label}', in the scenario '{script.name}'"
        try:
            expected, old_cache = before.player.play(replace(script, shared=False), rows_alone=block.compacts)
        except (CannotRun, TooLarge) as error:
            before.problem = f"the original layer does not run ({error})"
            return None
        if not is_finite(steps, expected):
            before.problem = "the original layer gives NaN"
            return None
        try:
            found, new_cache = after.player.play(script)
        except CannotRun as error:
            if may_raise and not isinstance(error, CannotLoad):
                after.problem = f"the fused layer refuses every scenario ({error})"
                return None
            raise VerificationError(f"Verification failed for {where}: {error}. Nothing was written.") from error
        error_found = float(token_errors(steps, expected, found).max())
        if not (script.is_padded or script.shared):
            error_found = max([error_found, *(float(differences(old_cache[n], new_cache[n]).max()) for n in old_cache)])
        if error_found > TOLERANCES[block.dtype]:
            raise VerificationError(
                f"Verification failed for {where}: the error is {error_found:.1e}, and {TOLERANCES[block.dtype]:.0e} "
                "is allowed. Nothing was written. Try another form, and report this as a fault in gqa-fuser."
            )
        return error_found


def _may_count_padding(block: AttentionBlock) -> bool:
    by_slot = block.rotary.positions not in ("input", "tokens") if block.rotary else block.rotary_left
    return by_slot or block.mask.window_counts_padding


def _frontier(original: Evaluator, plan: Plan) -> dict[str, tuple[Arrangement | None, Tensor]]:
    """The tensors at which both cuts start, each with its layout unless that is [batch, new, channels]."""
    block, facts = plan.block, original.facts
    starts: dict[Tensor, Arrangement | None] = {operand.tensor: operand.arrangement for operand in block.operands}
    if block.projections:
        starts = {projection.input: None for projection in block.projections}
    while virtual := [tensor for tensor in starts if tensor.is_virtual]:
        del starts[virtual[0]]
        assert virtual[0].producer
        starts |= dict.fromkeys(facts.data_inputs(virtual[0].producer))
    return {tensor.name: (arrangement, tensor) for tensor, arrangement in starts.items()}


class _Side:
    """One of the two versions of a layer."""

    def __init__(
        self,
        evaluator: Evaluator,
        scope: Scope,
        plan: Plan,
        frontier: dict[str, tuple[Arrangement | None, Tensor]],
        mode: Mode,
        tables: dict[int, Array],
    ) -> None:
        block, facts = plan.block, evaluator.facts
        self._evaluator, self._block, self._tables = evaluator, block, tables
        self.problem = ""

        def own(tensor: Tensor) -> Tensor:
            found = scope.lookup(tensor.name)
            if found is None:
                raise VerificationError(f"The rewrite lost the tensor '{tensor.name}'. This is a fault in gqa-fuser.")
            return found

        self._starts = {own(tensor): arrangement for arrangement, tensor in frontier.values()}
        pasts = [own(cache.past.tensor) for cache in block.caches if cache.past]
        # Without a past, presents are kept under their own names, only to be compared.
        self._presents = {
            (c.past.tensor if c.past else c.present).name: own(c.present) for c in block.caches if c.present
        }
        self.cut = evaluator.cut(scope, [own(block.context), *self._presents.values()], self._starts, mode)
        self._pasts = {past.name: past for past in pasts}
        types = {past: numpy_type(self.cut.dtype(past)) for past in pasts}
        self.player = Player(facts, types, self._forward, block.mask.single_token or facts.signature.new == 1)

    def _forward(self, step: Step, tokens: Array, cache: States, shared: bool) -> tuple[Array, States]:
        block = self._block
        given = {tensor: self._activations(i, tensor, step, tokens) for i, tensor in enumerate(self._starts)}
        given |= {past: cache[name] for name, past in self._pasts.items()}
        if shared and self._pasts:
            feeds = self._evaluator.feeds(self.cut, step, given)
            # Another layer's cache, of which only the shape is read, is a buffer of the same length.
            others = [t for t in self.cut.fed if t in self._evaluator.facts.signature.pasts and t not in given]
            capacity = Step.plain(step.batch, 1, _length(self._evaluator, given))
            feeds |= {
                self.cut.names[t]: capacity.feed(self._evaluator.facts.signature, t).astype(
                    feeds[self.cut.names[t]].dtype
                )
                for t in others
            }
            bound = {f"out:{i + 1}": self.cut.names[self._pasts[name]] for i, name in enumerate(self._presents)}
            try:
                (context,) = session.run_in_place(self._evaluator.session(self.cut), feeds, bound, ["out:0"])
            except session.FAILURES as error:
                raise CannotRun(session.reason(error)) from error
        else:
            context, *presents = self._evaluator.run(self.cut, step, given)
            cache = cache | dict(zip(self._presents, presents, strict=True))
        if context.size != step.valid.size * block.heads * block.head_size:
            raise CannotRun(f"its output has the shape {list(context.shape)}")
        arrangement = (
            Arrangement(1, block.heads, block.head_size)
            if block.heads_first
            else Arrangement(1, 1, block.heads * block.head_size)
        )
        return arrangement.tokens(context, step.batch), cache

    def _activations(self, number: int, tensor: Tensor, step: Step, tokens: Array) -> Array:
        """Random values that depend on the token alone."""
        shape = step.shape(self.cut.info(tensor).dims)
        width = math.prod(shape) // tokens.size
        if (key := width * 4 + number) not in self._tables:
            self._tables[key] = np.random.default_rng(number).standard_normal((VOCABULARY, width), np.float32)
        arrangement, values = self._starts[tensor], self._tables[key][tokens]
        return (arrangement.restore(values) if arrangement else values).reshape(shape)


def _length(evaluator: Evaluator, given: dict[Tensor, Array]) -> int:
    pasts = evaluator.facts.signature.pasts
    return next(int(array.shape[pasts[tensor]]) for tensor, array in given.items() if tensor in pasts)
