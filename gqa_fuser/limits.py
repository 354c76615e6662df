"""Bounds on what is read and evaluated, far above any real model."""

MAX_NODES = 1_000_000
MAX_DEPTH = 16  # subgraphs and function calls inside one another
MAX_RANK = 32
MAX_ELEMENTS = 2**27  # in any tensor that is computed to analyse or verify a layer
MAX_POSITIONS = 2**22  # rows of a rotary table, and the farthest position that is probed
MAX_CONFIG_BYTES = 2**26
