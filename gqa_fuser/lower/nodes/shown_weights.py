"""The attention weights that a model outputs, from the operator's fourth output."""

from __future__ import annotations

from gqa_fuser.emit.mask_conventions import StepInputs
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.lower.nodes.views import converted


def weights_outputs(inputs: StepInputs, block: AttentionBlock) -> list[str]:
    """The name of the fourth output, if the layer needs it. Adds the nodes that make the model's tensors from it."""
    if not block.weights:
        return []
    b = inputs.b
    own = (inputs.signature.batch, block.heads, inputs.signature.new, block.keys)
    wanted = {tensor: inputs.facts.seen_from(block.scope, tensor) for tensor in block.weights}
    alike = [tensor.name for tensor, info in wanted.items() if (info.dims, info.dtype) == (own, block.dtype)]
    weights_bhst = alike[0] if alike else b.name("weights")
    for tensor, info in wanted.items():
        if tensor.name != weights_bhst:
            # The last axis is left open, since a shared buffer does not show the number of keys.
            shaped = b.op("Reshape", weights_bhst, inputs.shape([*info.dims[:-1], -1]))
            b.node("Identity", [converted(b, shaped, block.dtype, info.dtype)], [tensor.name])
    return [weights_bhst]
