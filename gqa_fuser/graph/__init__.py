"""Index, build and edit graphs."""
