"""Spell out the And nodes that a target gets wrong."""
