"""Which element types onnxruntime's CUDA provider has kernels for, and which inputs it wants in host memory.

Read, not run. TYPES is from docs/OperatorKernels.md at commit a3abb20822e628ebe96a67a56417ea4bba5e4cb1 of the fork
bmehta001/onnxruntime, a development state that knows operator set 28. ON_HOST is from the kernels' sources, at various
commits. Older releases have fewer kernels: around 1.23, Equal and Pad end at operator set 18, ReduceMax and ReduceMin
at 19, and Flatten, Identity, If, Reshape, Shape, Squeeze, Transpose and Unsqueeze at 20.
"""

from onnx import TensorProto

BOOLEAN = {TensorProto.BOOL}
INTEGERS = {TensorProto.INT32, TensorProto.INT64}
IEEE = {TensorProto.FLOAT, TensorProto.FLOAT16}
FLOATS = IEEE | {TensorProto.BFLOAT16}
EVERY = BOOLEAN | INTEGERS | FLOATS  # no other type was looked at

# The types of the first input (Where: the second) that have a kernel at every operator set from 13 to 21.
TYPES: dict[str, set[int]] = {
    **dict.fromkeys(("Cast", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "Identity", "Reshape"), EVERY),
    **dict.fromkeys(("ScatterElements", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"), EVERY),
    **dict.fromkeys(("Abs", "Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sign", "Sub"), INTEGERS | FLOATS),
    **dict.fromkeys(("Greater", "Less", "ReduceMax", "ReduceMin", "Where"), INTEGERS | IEEE),
    **dict.fromkeys(("ArgMax", "MatMul", "Relu", "Sqrt"), FLOATS),
    **dict.fromkeys(("And", "If", "Not", "Or"), BOOLEAN),
    **dict.fromkeys(("CumSum", "Range"), INTEGERS | {TensorProto.FLOAT}),
    "Clip": IEEE | {TensorProto.INT64},
    "Equal": BOOLEAN | INTEGERS | IEEE,
    "Pad": BOOLEAN | FLOATS,
    "ReduceMean": FLOATS | {TensorProto.INT32},
    "ReduceSum": INTEGERS | FLOATS,
    # com.microsoft
    "GroupQueryAttention": {TensorProto.FLOAT16, TensorProto.BFLOAT16},
    "RotaryEmbedding": FLOATS,
}

# The positions of the inputs that a kernel reads on the host, at the operator sets where they are inputs.
ON_HOST: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("CumSum", "Expand", "Reshape", "Split", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), (1,)),
    "Clip": (),  # its bounds stay on the device
    "GroupQueryAttention": (6,),  # total_sequence_length; seqlens_k stays on the device
    "If": (0,),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
