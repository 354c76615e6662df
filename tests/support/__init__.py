"""What the tests share: fixtures, the command, and an independent comparison of two models."""

import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import pytest

from support.judge import judge

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
MANIFEST = json.loads((FIXTURES / "manifest.json").read_text())


def fixture(name):
    return FIXTURES / name / "model.onnx"


def folder_fixture(name):
    return FIXTURES / "folders" / name


def contents(folder):
    """Every file that is not hidden."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(p): (folder / p).read_bytes() for p in paths if not any(part.startswith(".") for part in p.parts)}


def require(available, what):
    """Skip on a machine that lacks a runtime. CI installs them all, so there it fails."""
    if not available:
        (pytest.fail if os.environ.get("GQA_FUSER_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def command(*arguments, **options):
    """Run gqa-fuser in a process of its own."""
    words = [sys.executable, "-m", "gqa_fuser", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def op_counts(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


def gqa_nodes(model):
    return [node for node in all_nodes(model.graph) if node.op_type == "GroupQueryAttention"]


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def verdicts(name, fused, **options):
    """Each scenario's verdict for a model that was made from the fixture `name`."""
    entry = MANIFEST[name]
    features = entry["features"]
    loose = entry["dtype"] == "float16" or "int8_dynamic" in features or "int4" in features
    found = judge(fixture(name), fused, entry["head_dim"], loose=loose, **options)
    return {scenario: verdict for scenario, (verdict, _) in found.items()}


def having(verdict, found):
    return {scenario for scenario, each in found.items() if each == verdict}


def save_external(model, path, location):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location)
    return path


def require_modules(*names):
    for name in names:
        require(importlib.util.find_spec(name), f"the package {name}")


def run(*words, **options):
    """Run a program that must succeed, and return what it printed."""
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
