"""Imports point one way, and a new pass or option is declared in one place."""

import ast
import graphlib
import json

import onnx
import pytest
from support import ROOT, fixture
from typer.testing import CliRunner

import gqa_fuser
from gqa_fuser import VerificationError, cli, pipeline
from gqa_fuser.ir.passes import Rewrite

PACKAGE = ROOT / "gqa_fuser"
# Each may import from those after it.
LAYERS = """
    __main__ integrations cli __init__ api package arguments pipeline unfusing layouts read_back final_run
    whole_model quantization cleanup transforms lower lift ir verification decompositions emit probe analysis files
    runtime graph text callers options report errors garbage_collection _version
""".split()  # noqa: SIM905
PASS_FOLDERS = {"quantization", "cleanup", "transforms", "lower"}
LIBRARIES = {"sympy": "cleanup/dimensions", "onnx_graphsurgeon": "graph/build.py", "onnxruntime": "runtime/session.py"}


def imports(path):
    """The dotted name of everything that the file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(name):
    """The path, as parts, of the module that holds an imported name."""
    parts = name.split(".")[1:]
    while parts and not PACKAGE.joinpath(*parts).with_suffix(".py").is_file():
        if PACKAGE.joinpath(*parts).is_dir():
            break
        parts.pop()
    return (*parts, "__init__") if PACKAGE.joinpath(*parts).is_dir() else tuple(parts)


def edges():
    for path in PACKAGE.rglob("*.py"):
        source = path.relative_to(PACKAGE).with_suffix("").parts
        yield from ((source, module_of(name)) for name in imports(path) if name.split(".")[0] == "gqa_fuser")


def test_imports_point_down_the_layers():
    upward = [(a, b) for a, b in edges() if LAYERS.index(a[0]) > LAYERS.index(b[0])]
    assert not upward and len(list(edges())) > 500


def test_no_folder_has_a_circle_of_imports():
    by_folder = {}
    for source, target in edges():
        depth = next((i for i, (a, b) in enumerate(zip(source, target, strict=False)) if a != b), None)
        if depth is not None:
            by_folder.setdefault(source[:depth], graphlib.TopologicalSorter()).add(source[depth], target[depth])
    assert ("lift",) in by_folder
    for sorter in by_folder.values():
        sorter.prepare()  # raises CycleError, which names the circle


def test_no_folder_of_passes_imports_another():
    assert not [(a, b) for a, b in edges() if a[0] != b[0] and {a[0], b[0]} <= PASS_FOLDERS]


def test_only_loading_and_saving_touch_the_record():
    users = {"/".join(a) for a, b in edges() if b == ("files", "record")}
    assert users == {"files/read", "files/serialize"}


@pytest.mark.parametrize(("library", "home"), LIBRARIES.items())
def test_each_library_has_one_home_and_is_used_by_its_public_names(library, home):
    used = {path: [name for name in imports(path) if name.split(".")[0] == library] for path in PACKAGE.rglob("*.py")}
    users = [path for path, names in used.items() if names]
    assert users and all(path.is_relative_to(PACKAGE / home) for path in users)
    assert {name for names in used.values() for name in names} == {library}


class Stamp(Rewrite):
    name = "stamp"
    text = "stamped"

    def rewrite(self):
        model = self.decoder.model.copy()
        model.proto.doc_string = self.text
        return model

    def check(self, rewritten):
        if rewritten.model.proto.doc_string != "stamped":
            raise VerificationError("The stamp is wrong.")

    def summary(self):
        return ("the doc string is new",)


def test_a_new_pass_is_one_line_in_the_pipeline(monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, Stamp))
    words = ["fuse", str(fixture("optimum-llama")), "-o", str(tmp_path / "out.onnx"), "--force"]
    assert "the doc string is new" in CliRunner().invoke(cli.app, words).stdout
    assert onnx.load(tmp_path / "out.onnx").doc_string == "stamped"
    passes = json.loads(CliRunner().invoke(cli.app, [*words, "--json"]).stdout)["passes"]
    assert [each["name"] for each in passes] == ["attention", "lean", "dimensions", "caller", "tidy", "stamp"]
    monkeypatch.setattr(Stamp, "text", "smudged")
    with pytest.raises(VerificationError, match="The stamp is wrong"):
        gqa_fuser.fuse(fixture("optimum-llama"))
