"""Replace attention with GroupQueryAttention."""
