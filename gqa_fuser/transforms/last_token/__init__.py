"""Compute logits for the last token only."""
