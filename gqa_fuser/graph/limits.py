"""Bounds on what is read and evaluated, far above any real model."""

from gqa_fuser.errors import InputError

MAX_NODES = 1_000_000  # with subgraphs, and with every function call inlined
MAX_DEPTH = 16  # subgraphs and function calls inside one another
MAX_RANK = 32  # the most axes that an array can have in numpy 1
MAX_ELEMENTS = 2**27  # in any tensor that is computed to analyse or verify a layer
MAX_POSITIONS = 2**22  # rows of a rotary table, and the farthest position that is probed
SHORTEST_TABLE = 15  # rows. The probes of a rotary need that many positions, so a shorter table is not recognised
MAX_CONFIG_BYTES = 2**26  # a JSON file is parsed whole, in memory


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise InputError(f"The model has more than {MAX_NODES:,} nodes, which is the limit. Split it.")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"Subgraphs are nested more than {MAX_DEPTH} deep, which is the limit. Flatten the model.")
