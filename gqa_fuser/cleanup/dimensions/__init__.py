"""Checking, repairing and renaming declared dimensions. sympy is used only here."""
