"""onnxruntime: its sessions and releases, what its kernels compute, and the record that a fused model carries."""
