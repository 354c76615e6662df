"""An environment that has only what one `pip install` would bring.

It hides the rest of this environment. A real one would compile torch again, and drift from the pinned versions.
"""

import json
import os
import sys
import sysconfig
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT, require

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Unmet(Exception):
    """A requirement that no installed package satisfies."""


def environment(arguments, scripts):
    """The variables for `pip install ARGUMENTS`. Its commands are linked in the new folder `scripts`."""
    folders, wanted = _resolve([each for argument in arguments for each in _requirements(argument)])
    wanted.add(PROJECT["name"])
    everything = _distributions((*folders, *sys.path))
    kept = [each for each in everything if canonicalize_name(each.name) in wanted]
    others = [each for each in everything if each not in kept]
    modules = _modules(others) - _modules(kept) - sys.stdlib_module_names
    _link_commands(kept, scripts)
    python_path = [str(Path(__file__).with_name("hiding")), *folders, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "GQA_FUSER_HIDDEN": json.dumps({"modules": sorted(modules), "distributions": [each.name for each in others]}),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PATH": os.pathsep.join([str(scripts), os.defpath]),
        "OMP_NUM_THREADS": "1",  # other tests have the other cores, and torch's idle threads spin
    }


def _requirements(argument):
    """Those of `.` come from pyproject.toml, since the installed metadata may be older."""
    if not argument.startswith("."):
        return [Requirement(argument)]
    texts = list(PROJECT["dependencies"])
    for extra in Requirement(PROJECT["name"] + argument[1:]).extras:
        texts += PROJECT["optional-dependencies"][extra]
    return list(map(Requirement, texts))


def _resolve(requirements):
    """Folders to search first, and the packages. Like pip, it takes the newer transformers where that is allowed."""
    newer = os.environ.get("GQA_FUSER_TRANSFORMERS_5")
    try:
        if newer and "transformers" in (wanted := _closure(requirements, (newer, *sys.path))):
            return [newer], wanted
    except Unmet:
        pass
    try:
        return [], _closure(requirements, tuple(sys.path))
    except Unmet as unmet:
        require(False, f"the package {unmet}")


def _closure(requirements, path):
    installed = {canonicalize_name(each.name): each for each in reversed(_distributions(path))}
    pending, seen = list(requirements), set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name not in installed or not requirement.specifier.contains(installed[name].version, prereleases=True):
            raise Unmet(requirement)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                own = map(Requirement, installed[name].requires or ())
                pending += [each for each in own if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


@cache
def _distributions(path):
    return list(metadata.distributions(path=list(path)))


def _modules(distributions):
    lines = [line for each in distributions for line in (each.read_text("RECORD") or "").splitlines()]
    return {line.partition("/")[0].partition(".")[0] for line in lines}


def _link_commands(distributions, folder):
    folder.mkdir()
    (folder / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (folder / "python").chmod(0o755)
    names = {point.name for each in distributions for point in each.entry_points.select(group="console_scripts")}
    for name in names:
        (folder / name).symlink_to(Path(sysconfig.get_path("scripts"), name))
