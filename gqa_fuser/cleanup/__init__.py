"""Passes beside attention: norms, common subexpressions, declared dimensions and provider workarounds."""
