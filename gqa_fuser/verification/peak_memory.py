"""The peak memory of a process that loads a model and runs it once. That process is this file, run as a program."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from gqa_fuser.graph.weights import Array
from gqa_fuser.runtime.session import model_session

# Only Linux says it here. The peak that `resource` gives starts from the parent's.
_STATUS = Path("/proc/self/status")
_KIB = 1024


def peak_bytes(
    model: Path, provider: str, threads: int, feeds: Mapping[str, Array], outputs: list[str], shared: Mapping[str, str]
) -> int | None:
    """Measure the peak, or return None if that fails. `shared` maps each present to the past whose memory it takes."""
    if not _STATUS.exists():
        return None
    job = pickle.dumps((model, provider, threads, feeds, outputs, shared))
    done = subprocess.run([sys.executable, "-P", "-m", __name__], input=job, capture_output=True, check=False)
    return int(done.stdout.split()[-1]) if done.returncode == 0 else None


def _main() -> None:
    model, provider, threads, feeds, outputs, shared = pickle.load(sys.stdin.buffer)
    model_session(model, provider, threads).run_in_place(feeds, outputs, shared)
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())
    print(int(kibibytes) * _KIB)


if __name__ == "__main__":
    _main()
