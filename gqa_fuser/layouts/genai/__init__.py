"""The folder that onnxruntime-genai runs: a new one for an export, or the one that its model builder wrote."""
