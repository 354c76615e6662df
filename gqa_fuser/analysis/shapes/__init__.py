"""The type and symbolic shape of each operator's outputs.

A rule says what holds in every run in which its node succeeds. It gives None for a size that it cannot tell, and raises
LookupError, TypeError or ValueError when it lacks what it needs; the outputs are then unknown.
"""

# Importing a module enters its rules in RULES.
from gqa_fuser.analysis.shapes import attention, elementwise, reshaping  # noqa: F401
from gqa_fuser.analysis.shapes.indexing import ENDLESS, python_slice, slice_ranges
from gqa_fuser.analysis.shapes.products import einsum_labels
from gqa_fuser.analysis.shapes.rules import RULES, Call

__all__ = ["ENDLESS", "RULES", "Call", "einsum_labels", "python_slice", "slice_ranges"]
