"""Reports as text. Whatever comes from a model is printed as plain text, never as markup or control codes.

Importing this package gives each kind of report its `str`. That way `report.py` need not import the text, which needs
the reports' types.
"""

from gqa_fuser import report
from gqa_fuser.text.bench import bench_lines
from gqa_fuser.text.dims import dims_lines
from gqa_fuser.text.fuse_details import fuse_details, inspect_details
from gqa_fuser.text.fuse_summary import fuse_summary, inspect_summary
from gqa_fuser.text.targets import targets_lines
from gqa_fuser.text.unfuse import unfuse_details, unfuse_summary
from gqa_fuser.text.verify import verify_lines

__all__ = ["fuse_details", "inspect_details", "unfuse_details"]

report.summary_lines.register(report.FuseReport, fuse_summary)
report.summary_lines.register(report.InspectReport, inspect_summary)
report.summary_lines.register(report.UnfuseReport, unfuse_summary)
report.summary_lines.register(report.VerifyReport, verify_lines)
report.summary_lines.register(report.DimsReport, dims_lines)
report.summary_lines.register(report.BenchReport, bench_lines)
report.summary_lines.register(report.TargetsReport, targets_lines)
