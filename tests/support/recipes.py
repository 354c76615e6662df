"""Runs the manual's recipes as they are written, each with only what it says to install."""

import re
import shlex
import shutil
import tempfile
from pathlib import Path

from support import ROOT, installs, run
from support.consumers import node_packages

_INSTALL = re.compile(r"^(pip|npm) install (.*)\n", re.MULTILINE)
_FILE_NAME = re.compile(r"# (\w+\.py)\n")  # the first line of a block that is saved, not run


def _by_heading(text, marks):
    return dict(part.split("\n", 1) for part in text.split(f"\n{marks} ")[1:])


def chapters():
    return _by_heading((ROOT / "docs/integrations.md").read_text(), "##")


def sections():
    """The text of each recipe, by its title."""
    return _by_heading((ROOT / "docs/recipes.md").read_text(), "##")


def installed(text, tool):
    """The arguments of a recipe's `pip install` or `npm install`."""
    return [word for name, words in _INSTALL.findall(text) if name == tool for word in shlex.split(words)]


class Recipes:
    """One working folder. `stand_ins` has the checkpoints to use in place of hub ids."""

    def __init__(self, folder, stand_ins=None):
        self.folder = folder
        self._stand_ins = stand_ins or {}
        self._printed = {}

    def run(self, title):
        """What the recipe's last block printed. A recipe runs once."""
        if title not in self._printed:
            self._printed[title] = self.run_text(sections()[title])
        return self._printed[title]

    def run_text(self, text):
        for name, stand_in in self._stand_ins.items():
            text = text.replace(name, str(stand_in))
        for package in installed(text, "npm"):
            link = self.folder / "node_modules" / package
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(node_packages(), "node_modules", package))
        with tempfile.TemporaryDirectory() as scratch:
            env = installs.environment(installed(text, "pip"), Path(scratch, "bin"))
            blocks = re.findall(r"```(sh|python|js)\n(.*?)```", _INSTALL.sub("", text), re.DOTALL)
            return [self._run_block(kind, code, env) for kind, code in blocks][-1]

    def _run_block(self, kind, code, env):
        if named := _FILE_NAME.match(code):
            (self.folder / named[1]).write_text(code)
            return ""
        node = [shutil.which("node"), "--input-type=module", "-e"]
        program = {"sh": ["sh", "-ec"], "python": ["python", "-c"], "js": node}[kind]
        return run(*program, code, cwd=self.folder, env=env)
