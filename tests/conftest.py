"""Two options for CI, which first runs every test with no runtime installed, and then again those that skipped."""

import json
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--record-skips", type=Path, metavar="FILE", help="list the tests that skip in this file")
    parser.addoption("--only-skipped", type=Path, metavar="FILE", help="run only the tests that this file lists")


def without_group(node_id):
    return node_id.rpartition("@")[0] if "@" in node_id.rpartition("]")[2] else node_id


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--record-skips"):
        path.write_text(json.dumps([without_group(each.nodeid) for each in terminalreporter.stats.get("skipped", [])]))


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--only-skipped"):
        skipped = set(json.loads(path.read_text()))
        # A file that skipped as a whole is listed by its own name.
        items[:] = [each for each in items if skipped & {without_group(each.nodeid), each.nodeid.partition("::")[0]}]
