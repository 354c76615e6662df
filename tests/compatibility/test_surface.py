"""A program written against a release keeps working: names, arguments, flags, exit codes and JSON only grow."""

import json

import pytest
from support import FIXTURES, surface

import gqa_fuser


def pinned(path):
    """The target's default was "cpu", or a genai config's provider. That meaning is now spelled None."""
    content = json.loads(path.read_text())
    for parameter in content["names"]["Options"]["parameters"]:
        if parameter[0] == "target" and parameter[2] == "'cpu'":
            parameter[2] = "None"
    for command in ("fuse", "inspect"):
        flag = content["commands"][command]["options"]["--target"]
        flag[0] = flag[0].replace("'cpu'", "None")
    return content


PINNED = {path.parent.name: pinned(path) for path in FIXTURES.glob("released/*/surface.json")}


def each(part):
    entries = [(release, *entry) for release, parts in PINNED.items() for entry in parts[part].items()]
    return [pytest.param(name, old, id=f"{release}-{name}") for release, name, old in entries]


def test_each_release_is_pinned():
    assert {"ffd6c70", "8d31b4b"} <= PINNED.keys()


def test_the_default_target_is_still_the_cpu():
    assert gqa_fuser.inspect(surface.LLAMA).target == "cpu"


@pytest.mark.parametrize(("name", "old"), each("names"))
def test_a_public_name_takes_the_same_calls(name, old):
    assert name in gqa_fuser.__all__
    new = surface.public_name(name)
    assert set(old["members"]) <= set(new["members"]) and set(old["bases"]) <= set(new["bases"])
    positional = [parameter for parameter in old["parameters"] if parameter[1] != "KEYWORD_ONLY"]
    assert new["parameters"][: len(positional)] == positional
    assert all(parameter in new["parameters"] for parameter in old["parameters"])
    added = [parameter for parameter in new["parameters"] if parameter not in old["parameters"]]
    assert not [name for name, _, default in added if "_empty" in default]


@pytest.mark.parametrize(("name", "old"), each("commands"))
def test_a_command_takes_the_same_words(name, old):
    new = surface.flags()[name]
    assert new["arguments"] == old["arguments"]
    assert {flag: new["options"].get(flag) for flag in old["options"]} == old["options"]
    assert not [flag for flag, (*_, required) in new["options"].items() if required and flag not in old["options"]]


@pytest.mark.parametrize(("name", "old"), each("runs"))
def test_a_run_has_the_same_exit_code_and_json_fields(name, old):
    new = surface.run_result(name)
    assert (new["exit"], new["schema_version"]) == (old["exit"], old["schema_version"])
    assert not set(old["fields"]) - set(new["fields"])
