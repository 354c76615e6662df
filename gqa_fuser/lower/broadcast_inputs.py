"""Inputs with an entry for each new token, such as the positions, which a caller may give once for the whole batch.

Most exports broadcast them, and transformers makes positions of [1, tokens] by default. The fused nodes index and move
tokens by row, so each such input is expanded first.
"""

from __future__ import annotations

from gqa_fuser.analysis.declarations import declarations
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.signature import Role
from gqa_fuser.emit.guards import ViolationCounts
from gqa_fuser.emit.shims import Shims
from gqa_fuser.graph.assertion import Assertions, guard_name
from gqa_fuser.graph.index import Tensor
from gqa_fuser.report import Restriction

TOKEN_INPUTS = Restriction(
    "token_inputs", "positions and token types must have one entry for each new token, or just one"
)
UNEXPANDED = Restriction(TOKEN_INPUTS.code, "positions and token types must have a row for each sequence", False)


def token_inputs(facts: Facts) -> dict[Tensor, int]:
    """Each with its batch axis, which the tokens' axis follows."""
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
    """Any other number of tokens raises. The original may have sliced such an input, which is not known."""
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
