"""The rewrites. Each folder is one `Pass`."""
