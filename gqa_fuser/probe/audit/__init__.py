"""Audits: static proofs that what a probe shows at small sizes holds at every size.

A mask in blocks of 4,096 gives the same result as a plain one at any size that is cheap to try. These checks read the
operators and constants of a cut, and pass it only if nothing in it can change behaviour beyond the sizes probed.
"""

from gqa_fuser.probe.audit.channels import channel_labels
from gqa_fuser.probe.audit.mask import mask_distances
from gqa_fuser.probe.audit.pointwise import (
    require_constant,
    require_no_length,
    require_no_size,
    require_plain_count,
    require_pointwise,
    require_uniform,
)
from gqa_fuser.probe.audit.thresholds import SMALL, landmarks

__all__ = [
    "SMALL",
    "channel_labels",
    "landmarks",
    "mask_distances",
    "require_constant",
    "require_no_length",
    "require_no_size",
    "require_plain_count",
    "require_pointwise",
    "require_uniform",
]
