"""An option is declared once, as a field of `Options`, and the command and the Olive pass get it from there."""

import dataclasses
from typing import Annotated

import typer
from support import require_modules
from typer.testing import CliRunner

from gqa_fuser import Options, options
from gqa_fuser.cli import flags


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoreOptions(Options):
    tile_rows: Annotated[int | None, options.OptionHelp("Rows in a tile.", options.Group.SPEED, "N")] = None


def declared_with_one_more():
    assert not hasattr(Options, "tile_rows")  # with an option that exists already, no test here could fail
    return options.declared_options(MoreOptions)


def test_a_new_option_reaches_the_command(monkeypatch):
    monkeypatch.setattr(flags, "declared_options", declared_with_one_more)
    monkeypatch.setattr(flags, "Options", MoreOptions)
    app, seen = typer.Typer(), []
    app.command("run")(flags.with_option_flags()(lambda **given: seen.append(flags.options_from(given))))
    words = ["--tile-rows", "32", "--no-guard", "--eos-token-id", "1", "--eos-token-id", "2", "--role", "a=b=mask"]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert seen == [MoreOptions(tile_rows=32, guard=False, eos_token_id=(1, 2), roles={"a=b": "mask"})]
    assert "Rows in a tile." in CliRunner().invoke(app, ["--help"]).stdout


def test_a_new_option_reaches_olive(monkeypatch):
    require_modules("olive")
    from olive.hardware import AcceleratorSpec

    from gqa_fuser.integrations import olive

    monkeypatch.setattr(olive, "declared_options", declared_with_one_more)
    monkeypatch.setattr(olive, "Options", MoreOptions)
    cpu = AcceleratorSpec("cpu")
    parameters = olive.GqaFuser._default_config(cpu)
    assert {field.name for field in dataclasses.fields(MoreOptions)} <= set(parameters)
    assert (parameters["tile_rows"].type_, parameters["roles"].type_) == (int, dict[str, str])
    config = olive.GqaFuser.generate_config(cpu, {"tile_rows": 32}, disable_search=True)
    assert olive._options(config, cpu) == MoreOptions(target="cpu", tile_rows=32)


def test_options_can_be_hashed():
    assert len({Options(), Options(), Options(roles={"x": "mask"})}) == 2
