"""A model in OpenVINO, behind as much of onnxruntime's interface as the tests use."""

import os
import sys
from types import SimpleNamespace

import onnx

from support import require

# By default OpenVINO computes in bfloat16 where it can, and rounds the input of a quantized matrix to 8 bits.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_NUM_THREADS": 1}


def _openvino():
    folder = os.environ.get("GQA_FUSER_OPENVINO")
    require(folder, "GQA_FUSER_OPENVINO, a folder with OpenVINO")
    sys.modules["openvino_telemetry"] = None  # so that importing it fails, even where it is installed
    if folder not in sys.path:
        sys.path.append(folder)
    import openvino

    return openvino


class OpenVinoSession:
    def __init__(self, path):
        self._model = _openvino().Core().compile_model(str(path), "CPU", _EXACT)
        self._graph = onnx.load(path, load_external_data=False).graph

    def get_inputs(self):
        return list(map(_described, self._graph.input))

    def get_outputs(self):
        return list(map(_described, self._graph.output))

    def run(self, names, feeds):
        results = self._model(feeds)
        return [results[name] for name in names or [each.name for each in self._graph.output]]


def _described(value):
    tensor = value.type.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim]
    return SimpleNamespace(
        name=value.name, shape=shape, type=f"tensor({onnx.TensorProto.DataType.Name(tensor.elem_type).lower()})"
    )
