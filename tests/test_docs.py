"""The manual says what the code does. GQA_FUSER_UPDATE_DOCS=1 writes the generated tables."""

import os
import re
import shlex

import pytest
import typer.main
from support import FIXTURES, ROOT, command

import gqa_fuser
from gqa_fuser import cli
from gqa_fuser.analysis.signature import Role, StateKind
from gqa_fuser.graph.refusal import ADVICE
from gqa_fuser.lower import restrictions
from gqa_fuser.text.targets import target_rows

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def markdown(header, *rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def test_the_target_tables_are_the_codes():
    report, path = gqa_fuser.targets(), ROOT / "docs/targets.md"
    header, *rows = target_rows(report)
    tables = {
        "targets": markdown(
            ["Target", "Provider", "For", "Notes"],
            *([f"`{t.name}`", t.provider or "", t.description, " ".join(t.notes)] for t in report.targets),
        ),
        "features": markdown(header, *([report.features.get(first, first), *rest] for first, *rest in rows)),
    }
    text = path.read_text()
    for name, table in tables.items():
        text, count = re.subn(rf"<!-- {name} -->\n(\n(\|.*\n)+)?", f"<!-- {name} -->\n\n{table}", text)
        assert count == 1
    if os.environ.get("GQA_FUSER_UPDATE_DOCS"):
        path.write_text(text)
    assert path.read_text() == text


def test_every_code_and_option_is_documented():
    codes = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/forms.md").read_text(), re.MULTILINE))
    assert codes >= {*ADVICE, *(each.code for each in restrictions.RESTRICTIONS)}
    terms = set(re.findall(r"`(\w+)`", (ROOT / "docs/signature.md").read_text()))
    assert terms >= {*Role, *StateKind}
    page = (ROOT / "docs/commands.md").read_text()
    for each in typer.main.get_command(cli.app).commands.values():
        for option in (parameter for parameter in each.params if parameter.opts[0].startswith("-")):
            assert any(name in page for name in (*option.opts, *option.secondary_opts)), option.opts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in re.findall(r"^#+-(.*)", path.read_text().lower().replace(" ", "-"), re.MULTILINE)


@pytest.mark.parametrize("page", ["README.md", "docs/dims.md", "docs/signature.md", "docs/unfuse.md"])
def test_the_output_shown_is_real(page, tmp_path):
    def steady(text):
        """Without line breaks, and what depends on the machine or the release."""
        return re.sub(r"\d\.\de-\d+|onnxruntime 1\.\d+", "", " ".join(text.split()))

    (tmp_path / "fixtures").symlink_to(FIXTURES)
    line, shown = re.search(r"```console\n\$ gqa-fuser (.*?)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL).groups()
    assert steady(command(*shlex.split(line), cwd=tmp_path).stdout) == steady(shown)
