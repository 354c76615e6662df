"""Running models, and single layers, against each other."""
