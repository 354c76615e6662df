"""Decompositions of fused operators into standard ones, which lifting reads and `unfuse` writes."""
