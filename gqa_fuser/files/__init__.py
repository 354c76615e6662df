"""Reading, locating, streaming and writing. Weights stay on disk throughout."""
