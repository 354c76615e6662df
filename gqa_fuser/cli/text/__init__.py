"""Reports as text for a terminal. Whatever comes from a model is printed as text, never as markup or control codes."""

from gqa_fuser.cli.text.bench import bench_lines
from gqa_fuser.cli.text.dims import dims_lines
from gqa_fuser.cli.text.fuse import fuse_lines
from gqa_fuser.cli.text.inspect import inspect_lines
from gqa_fuser.cli.text.shared import printable, table
from gqa_fuser.cli.text.targets import support_text, target_rows, targets_lines
from gqa_fuser.cli.text.unfuse import unfuse_lines
from gqa_fuser.cli.text.verify import verify_lines

__all__ = [
    "bench_lines",
    "dims_lines",
    "fuse_lines",
    "inspect_lines",
    "printable",
    "support_text",
    "table",
    "target_rows",
    "targets_lines",
    "unfuse_lines",
    "verify_lines",
]
