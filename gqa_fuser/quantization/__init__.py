"""The lossy passes: half precision, weights in 4 or 8 bits, and a quantized KV cache."""
