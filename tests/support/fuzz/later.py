"""Nodes that follow attention. Each function takes the graph and the hidden state, [batch, new, HIDDEN].

It gives something of that shape to add to the state, or None if it only adds an output.
"""

import numpy as np
from onnx import TensorProto

from support.synthetic import END, HIDDEN

EXPERTS = 3
CAPACITY = 2
TAPS = 3


def _linear(g, x, columns=HIDDEN, rows=HIDDEN):
    return g.op("MatMul", x, g.matrix(rows, columns))


def _mean(g, x, axis):
    if g.spelling.opset >= 18:
        return g.op("ReduceMean", x, [axis])
    return g.op("ReduceMean", x, axes=[axis])


def _swapped(g, x):
    return g.op("Transpose", x, perm=[0, 2, 1])


def _token_numbers(g):
    return g.op("Range", 0, g.op("Squeeze", g.new), 1)


def _causal_products(g, x):
    """Small products of each pair of tokens, and the factor that clears those with a later token."""
    queries = g.op("Tanh", _linear(g, x, 4))
    keys = g.op("Tanh", _linear(g, x, 4))
    numbers = _token_numbers(g)
    earlier = g.op("LessOrEqual", g.op("Unsqueeze", numbers, [0]), g.op("Unsqueeze", numbers, [1]))
    return g.op("MatMul", queries, _swapped(g, keys)), g.float(earlier)


def shift_by_pad(g, x):
    return g.op("Pad", x, [0, 1, 0, 0, -1, 0])


def shift_by_pad_and_slice(g, x):
    return g.slice(g.op("Pad", x, [0, 0, 0, 0, 1, 0]), 1, END, axis=1)


def shift_by_gather(g, x):
    return g.op("Gather", x, g.op("Max", g.op("Sub", _token_numbers(g), 1), 0), axis=1)


def shift_by_concat(g, x):
    return g.op("Concat", g.slice(x, -1, END, axis=1), g.slice(x, 0, -1, axis=1), axis=1)


def shift_with_state(g, x):
    joined = g.op("Concat", g.state(g.slice(x, -1, END, axis=1)), x, axis=1)
    return g.slice(joined, 0, -1, axis=1)


def shift_of_flat_tokens(g, x):
    rows = g.op("Pad", g.op("Reshape", x, [-1, HIDDEN]), [1, 0, -1, 0])
    return g.op("Reshape", rows, g.op("Shape", x))


def reversed_tokens(g, x):
    return g.slice(x, -1, -END, step=-1, axis=1)


def first_token(g, x):
    return g.slice(x, 0, 1, axis=1)


def running_sum(g, x):
    return g.op("CumSum", g.op("Mul", x, 0.3), 1, reverse=g.pick([0, 1]))


def running_count(g, x):
    signs = g.op("Cast", g.op("Greater", _linear(g, x, 1), 0.0), to=g.pick([TensorProto.INT32, TensorProto.INT64]))
    return g.op("Mul", g.op("Tanh", x), g.float(g.op("CumSum", signs, g.pick([1, -2]))))


def capacity_routing(g, x):
    best = g.op("ArgMax", _linear(g, x, EXPERTS), axis=-1)
    chosen = g.op("Cast", g.op("Equal", best, np.arange(EXPERTS)), to=TensorProto.INT64)
    fits = g.op("LessOrEqual", g.op("CumSum", chosen, 1), CAPACITY)
    return _linear(g, g.op("Mul", g.float(chosen), g.float(fits)), rows=EXPERTS)


def convolution(g, x):
    weights = g.random.normal(0, 0.5, (HIDDEN, 1, TAPS))
    pads = g.pick([[TAPS - 1, 0], [1, 1]])
    return _swapped(g, g.op("Conv", _swapped(g, x), weights, group=HIDDEN, pads=pads))


def masked_convolution(g, x):
    return convolution(g, g.op("Mul", x, g.unpadded()))


def falsely_masked_convolution(g, x):
    kind = g.pick(["Add", "Sub", "Max"])
    return convolution(g, g.op("Mul", x, g.op(kind, 0.5, g.unpadded())))


def convolution_masked_after(g, x):
    return g.op("Mul", convolution(g, x), g.unpadded())


def pooling_window(g, x):
    kind = g.pick(["MaxPool", "AveragePool"])
    return _swapped(g, g.op(kind, _swapped(g, x), kernel_shape=[TAPS], pads=[1, 1]))


def instance_norm(g, x):
    return _swapped(g, g.op("InstanceNormalization", _swapped(g, x), np.ones(HIDDEN), np.zeros(HIDDEN), epsilon=0.1))


def mean_of_tokens(g, x):
    return _mean(g, x, g.pick([1, -2]))


def mean_of_rows(g, x):
    return _mean(g, x, 0)


def softmax_over_tokens(g, x):
    return g.op("Softmax", x, axis=1)


def linear_attention(g, x):
    products, earlier = _causal_products(g, x)
    return g.op("MatMul", g.op("Mul", products, earlier), g.op("Mul", x, 0.2))


def spelled_softmax(g, x):
    products, earlier = _causal_products(g, x)
    powers = g.op("Mul", g.op("Exp", products), earlier)
    return g.op("MatMul", g.op("Div", powers, g.op("ReduceSum", powers, [-1])), x)


def unmasked_pooling(g, x):
    g.extra_output(g.op("ReduceSum", x, [1], keepdims=0), [g.B, HIDDEN], token_axis=None)


def mlp(g, x):
    return _linear(g, g.op(g.pick(["Relu", "Tanh", "Erf", "Softplus"]), _linear(g, x, 16)), rows=16)


def gated_mlp(g, x):
    gate = _linear(g, x, 16)
    return _linear(g, g.op("Mul", g.op("Sigmoid", gate), _linear(g, x, 16)), rows=16)


def rms_norm(g, x):
    return g.op("Div", x, g.op("Sqrt", g.op("Add", _mean(g, g.op("Mul", x, x), g.pick([-1, 2])), 1e-5)))


def layer_norm(g, x):
    if g.spelling.opset >= 17:
        return g.op("LayerNormalization", x, g.random.uniform(0.5, 1.5, HIDDEN))
    return rms_norm(g, g.op("Sub", x, _mean(g, x, -1)))


def routing(g, x):
    """The best expert, weighted by its lead: so a near tie, which rounding may decide, changes nothing."""
    shares, experts = g.op("TopK", g.op("Softmax", _linear(g, x, EXPERTS), axis=-1), [2], outputs=2)
    lead = g.op("Sub", g.slice(shares, 0, 1), g.slice(shares, 1, 2))
    chosen = g.op("Gather", g.matrix(EXPERTS, HIDDEN), g.op("Gather", experts, 0, axis=2))
    return g.op("Mul", lead, chosen)


def flat_tokens(g, x):
    rows = g.op("Gemm", g.op("Reshape", x, [-1, HIDDEN]), g.matrix(HIDDEN, HIDDEN))
    return g.op("Reshape", g.op("Tanh", rows), g.pick([g.op("Shape", x), g.shape(g.batch, g.new, HIDDEN)]))


def swapped_channels(g, x):
    return g.op("Concat", g.slice(x, 5, END), g.slice(x, 0, 5), axis=-1)


def running_sum_of_channels(g, x):
    return g.op("CumSum", g.op("Mul", x, 0.1), g.pick([2, -1]))


def masked_pooling(g, x):
    factor = g.unpadded()
    total = g.op("ReduceSum", g.op("Mul", x, factor), [1], keepdims=0)
    count = g.op("Max", g.op("ReduceSum", factor, [1], keepdims=0), 1.0)
    g.extra_output(g.op("Div", total, count), [g.B, HIDDEN], token_axis=None)


def hidden_output(g, x):
    g.extra_output(x, [g.B, g.S, HIDDEN], token_axis=1)


def value_head(g, x):
    g.extra_output(g.op("Squeeze", _linear(g, x, 1), [2]), [g.B, g.S], token_axis=1)


def _by_name(*functions):
    return {function.__name__: function for function in functions}


MIXING = _by_name(
    shift_by_pad,
    shift_by_pad_and_slice,
    shift_by_gather,
    shift_by_concat,
    shift_with_state,
    shift_of_flat_tokens,
    reversed_tokens,
    first_token,
    running_sum,
    running_count,
    capacity_routing,
    convolution,
    masked_convolution,
    falsely_masked_convolution,
    convolution_masked_after,
    pooling_window,
    instance_norm,
    mean_of_tokens,
    mean_of_rows,
    softmax_over_tokens,
    linear_attention,
    spelled_softmax,
    unmasked_pooling,
)
HARMLESS = _by_name(
    mlp,
    gated_mlp,
    rms_norm,
    layer_norm,
    routing,
    flat_tokens,
    swapped_channels,
    running_sum_of_channels,
    masked_pooling,
    hidden_output,
    value_head,
)
