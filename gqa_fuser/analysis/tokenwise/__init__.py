"""Taint analysis that follows the values of padded tokens through a graph.

Each operator that keeps tokens apart has a rule. Any other operator is taken to mix them.
"""

from gqa_fuser.analysis.tokenwise.marks import Mark, Place, Span, tokens_in
from gqa_fuser.analysis.tokenwise.rules import Masking
from gqa_fuser.analysis.tokenwise.trace import find_leaks, follow_tokens, varies_by_token

__all__ = ["Mark", "Masking", "Place", "Span", "find_leaks", "follow_tokens", "tokens_in", "varies_by_token"]
