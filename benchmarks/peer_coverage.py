"""How many of the fixtures that should fuse each fuser gets right, by the judge of the tests."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
from common import environment, print_table, quietly
from peers import PEERS
from support import MANIFEST, fixture, gqa_nodes, having, verdicts

import gqa_fuser

GRADES = {
    "exact": "every layer is fused, and every scenario agrees",
    "limited": "the same, but some scenario raises",
    "wrong": "some scenario gives other logits, with no error",
    "broken": "the result has the operator, and cannot run one plain sequence",
    "unfused": "some layer is left, or the fuser failed",
}
# ModelOpt's own extra asks for CUDA packages that its graph surgery does not use.
MODELOPT = ["nvidia-modelopt==0.49.0", "lief", "onnx-graphsurgeon", "onnxconverter-common", "cppimport", "polygraphy"]


def grade(name: str, path: Path) -> str:
    count = len(gqa_nodes(onnx.load(path, load_external_data=False))) if path.exists() else 0
    if not count:
        return "unfused"
    try:
        found = verdicts(name, path)
    except Exception:
        return "broken"
    if found["single"] == "refused":
        return "broken"
    if having("WRONG", {scenario: each for scenario, each in found.items() if scenario != "shared-buffer"}):
        return "wrong"
    if count < MANIFEST[name]["attention_layers"]:
        return "unfused"
    return "exact" if set(found) - having("ok", found) - having("n/a", found) <= {"batch-chunked"} else "limited"


def main() -> None:
    names = [name for name, entry in MANIFEST.items() if entry["expect"] == "fuse" and entry["dtype"] != "bfloat16"]
    python, rows = environment("current"), []
    if subprocess.run([python, "-m", "pip", "install", "--quiet", *MODELOPT], capture_output=True).returncode:
        print("ModelOpt does not install here.", file=sys.stderr)
        del PEERS["modelopt"]
    with tempfile.TemporaryDirectory() as folder:
        for fuser in ("gqa-fuser", *PEERS):
            out = Path(folder, fuser)
            if fuser in PEERS:
                quietly(python, Path(__file__).with_name("peers.py"), fuser, out, *map(fixture, names))
            else:
                for name in names:
                    gqa_fuser.fuse(fixture(name), out / name)
            counts = Counter(grade(name, out / name / "model.onnx") for name in names)
            rows.append([fuser, *(counts[each] for each in GRADES)])
    print_table([f"Of {len(names)} exports", *GRADES], rows)
    print(*(f"{name}: {meaning}" for name, meaning in GRADES.items()), sep="\n")


if __name__ == "__main__":
    main()
