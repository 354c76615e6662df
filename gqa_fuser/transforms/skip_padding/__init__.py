"""`--skip-padding`: between the attention layers, the unpadded tokens of all rows are one sequence."""
