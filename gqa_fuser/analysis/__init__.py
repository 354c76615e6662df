"""Static analysis: what is known of a model without running it."""
