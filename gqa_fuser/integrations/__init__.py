"""Folder layouts and passes for the tools that consume a fused model."""
