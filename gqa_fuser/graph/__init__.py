"""Reading, indexing, editing and writing models. Weights stay on disk throughout."""
