"""From onnxruntime's fused operators back to standard ONNX."""
