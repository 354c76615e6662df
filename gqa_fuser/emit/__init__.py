"""Building blocks for the nodes that passes add: sizes, lengths and positions, guards, and gathers along the tokens."""
