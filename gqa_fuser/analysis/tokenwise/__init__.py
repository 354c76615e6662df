"""Where the values of padded tokens go. Each operator that keeps tokens apart has a rule; any other is not safe."""

from gqa_fuser.analysis.tokenwise.marks import Mark, Place, Span, tokens_in
from gqa_fuser.analysis.tokenwise.order import follow_tokens, varies_by_token
from gqa_fuser.analysis.tokenwise.trace import find_leaks
from gqa_fuser.analysis.tokenwise.visit import Masking

__all__ = ["Mark", "Masking", "Place", "Span", "find_leaks", "follow_tokens", "tokens_in", "varies_by_token"]
