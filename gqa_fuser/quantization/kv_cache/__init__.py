"""`--kv-cache`: a cache in 8 or 4 bits, and reading one back."""
