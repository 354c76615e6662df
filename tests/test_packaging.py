"""The package does its main job outside the checkout, however it was installed.

These tests download dependencies, so they run only if GQA_FUSER_PYTHONS names an oldest and a newest interpreter.
"""

import json
import os
import shutil
import sys
import tomllib

import pytest
from support import ROOT, fixture, require, require_modules, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOWEST = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
UV = [sys.executable, "-m", "uv", "--quiet"]


def wheel(source):
    run(*UV, "build", "--wheel", "--out-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the package"]):
        run(*git, *words)
    return f"gqa-fuser @ git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("python", "package", "pins"),
    [(0, git_url, []), (0, wheel, LOWEST), (1, wheel, []), (1, git_url, [])],
    ids=["oldest python, git", "oldest python, wheel, lowest versions", "newest python, wheel", "newest python, git"],
)
def test_an_installed_copy_fuses_and_verifies(python, package, pins, tmp_path):
    require(os.environ.get("GQA_FUSER_PYTHONS"), "GQA_FUSER_PYTHONS, two interpreters to install for")
    require_modules("uv")
    shutil.copytree(ROOT / "gqa_fuser", tmp_path / "source/gqa_fuser", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(*UV, "venv", "--python", os.environ["GQA_FUSER_PYTHONS"].split(os.pathsep)[python], venv := tmp_path / "venv")
    run(*UV, "pip", "install", "--python", venv, package(tmp_path / "source"), *pins)
    shutil.rmtree(tmp_path / "source")

    def installed(*words):
        return run(venv / "bin/gqa-fuser", *words, cwd=tmp_path)

    assert "Example:" in installed("fuse", "--help") and list(venv.glob("lib/*/site-packages/gqa_fuser/py.typed"))
    cases = [("optimum-llama", [])]
    cases += [("dynamo-gemma2", ["--padding", "right", "--ort-version", "1.23"]), ("genai-llama", [])] * bool(pins)
    for name, options in cases:
        assert json.loads(installed("fuse", fixture(name), "-o", name, "--json", *options))["fused"] == 2
        assert "The models agree" in installed("verify", fixture(name), name)
    assert installed("dims", "optimum-llama").startswith("0 false")
    shutil.rmtree(venv)
