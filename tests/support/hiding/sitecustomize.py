"""Makes packages look as if they were not installed. Python runs this at its start, for installs.py."""

import json
import os
import sys
from importlib.machinery import PathFinder
from importlib.metadata import Distribution

HIDDEN = json.loads(os.environ["GQA_FUSER_HIDDEN"])
MODULES, DISTRIBUTIONS = set(HIDDEN["modules"]), set(HIDDEN["distributions"])


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in MODULES else PathFinder.find_spec(name, path, target)


def discover(_, everything=Distribution.discover, **options):
    """Not in the finder, because the importlib_metadata backport adds one of its own."""
    return (each for each in everything(**options) if each.name not in DISTRIBUTIONS)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
Distribution.discover = classmethod(discover)
