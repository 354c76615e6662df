"""Find, read and write models and the files beside them. Weights stay on disk throughout."""
