"""Everything that a program can rely on in the installed gqa-fuser, as plain data."""

import dataclasses
import functools
import inspect
import json
import tempfile

import typer.main

import gqa_fuser
from gqa_fuser import cli
from support import command, fixture

LLAMA = fixture("optimum-llama")
# Between them, these fill every field of every report and reach every exit code but 130.
RUNS = {
    "fuse": ["fuse", fixture("optimum1x-llama"), "-o", "out.onnx"],
    "fuse, genai": ["fuse", LLAMA, "-o", "out", "--layout", "genai", "--eos-token-id", "2"],
    "fuse, nothing to fuse": ["fuse", fixture("optimum-bert"), "-o", "out.onnx"],
    "fuse, missing input": ["fuse", "missing.onnx", "-o", "out.onnx"],
    "fuse, unknown target": ["fuse", LLAMA, "-o", "out.onnx", "--target", "tpu"],
    "inspect": ["inspect", fixture("optimum-gemma2"), "--padding", "right"],
    "inspect, unsafe nodes": ["inspect", fixture("genai-gemma2"), "--target", "webgpu"],
    "verify": ["verify", LLAMA, LLAMA],
    "verify, other model": ["verify", LLAMA, fixture("optimum-mistral")],
    "dims": ["dims", fixture("optimum1x-llama")],
    "dims, repaired": ["dims", fixture("optimum1x-llama"), "-o", "out.onnx"],
    "bench": ["bench", LLAMA, "--rounds", "1", "--context", "4"],
    "unfuse": ["unfuse", fixture("genai-llama"), "-o", "out.onnx"],
    "targets": ["targets"],
}


def parameters(function):
    return [[each.name, each.kind.name, repr(each.default)] for each in inspect.signature(function).parameters.values()]


def public_name(name):
    value = getattr(gqa_fuser, name)
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        found = {"parameters": parameters(value)}
    else:
        found = {"parameters": []}
    is_class = inspect.isclass(value)
    found["members"] = [member for member in dir(value) if is_class and not member.startswith("_")]
    found["bases"] = [base.__name__ for base in value.__mro__[1:]] if is_class else []
    if is_class and issubclass(value, Exception):
        found["members"] = []  # they are Python's
    return found


def flags():
    """For each command, its arguments in order, and each flag's default and whether it takes values."""
    found = {}
    for name, each in typer.main.get_command(cli.app).commands.items():
        options = [parameter for parameter in each.params if parameter.opts[0].startswith("-")]
        found[name] = {
            "arguments": [parameter.name for parameter in each.params if parameter not in options],
            "options": {
                flag: [repr(option.default), bool(option.is_flag), bool(option.multiple), bool(option.required)]
                for option in options
                for flag in (*option.opts, *option.secondary_opts)
            },
        }
    return found


def fields(value, path=""):
    """The path and type of each value in a JSON document, other than null."""
    if isinstance(value, dict):
        keyed_by_data = path.endswith(("load_seconds", "file_bytes", "peak_bytes", "graph_ms", "renamed", "example"))
        return {each for key, item in value.items() for each in fields(item, f"{path}.{'*' if keyed_by_data else key}")}
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(fields(item, f"{path}[]") for item in value))
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}


@functools.cache
def run_result(name):
    with tempfile.TemporaryDirectory() as folder:
        done = command(*RUNS[name], "--json", cwd=folder)
    report = json.loads(done.stdout)
    return {"exit": done.returncode, "schema_version": report["schema_version"], "fields": sorted(fields(report))}


def surface():
    return {
        "names": {name: public_name(name) for name in gqa_fuser.__all__},
        "commands": flags(),
        "runs": {name: run_result(name) for name in RUNS},
    }
