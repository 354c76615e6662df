"""Fused operators, spelled in standard ones."""
