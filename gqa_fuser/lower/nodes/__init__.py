"""From blocks to GroupQueryAttention nodes. Nothing here looks for a pattern."""
