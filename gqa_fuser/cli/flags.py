"""The flags of `fuse` and `inspect`, made from the fields of `Options`."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

from typer import Option
from typer.core import TyperCommand

from gqa_fuser.errors import UsageError
from gqa_fuser.options import Group, OptionField, Options, declared_options

F = TypeVar("F", bound=Callable[..., None])


def with_option_flags(inspects: bool = False) -> Callable[[F], F]:
    """Give a command that takes `**given` a flag for each option or, with `inspects`, for those of `inspect`."""

    def decorate(command: F) -> F:
        own = inspect.signature(command, eval_str=True).parameters.values()
        first = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
        last = [each for each in own if each.kind is each.KEYWORD_ONLY]
        flags = [_parameter(each) for each in declared_options() if each.about.inspects or not inspects]
        parameters = [*first, *flags, *last]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


class GroupedHelp(TyperCommand):
    """A command whose --help lists the flags under headings, with the everyday ones first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *Group)}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            heading = getattr(parameter, "rich_help_panel", None) or Group.SCRIPTS
            if row:
                rows["Arguments" if parameter.param_type_name == "argument" else heading].append(row)
        for heading, own in rows.items():
            if own:
                with formatter.section(heading):
                    formatter.write_dl(own)


def options_from(given: Mapping[str, Any]) -> Options:
    values = dict(given)
    for option in declared_options():
        container = typing.get_origin(option.type)
        if container is tuple and option.name in given:
            values[option.name] = tuple(given[option.name] or ())
        if container is Mapping and option.name in given:
            values[option.name] = pairs(given[option.name], f"{option.flag} {option.about.metavar}")
    return Options(**values)


def pairs(words: Iterable[str] | None, usage: str) -> dict[str, str]:
    """Parse words of the form KEY=VALUE. `usage` is that form as an error shows it."""
    found: dict[str, str] = {}
    for word in words or ():
        key, _, value = word.rpartition("=")
        if not key or not value or found.setdefault(key, value) != value:
            left, _, right = usage.rpartition(" ")[2].partition("=")
            raise UsageError(f"Write each as {usage}, with one {right} for each {left}.")
    return found


def _parameter(option: OptionField) -> inspect.Parameter:
    kind = option.type
    default = option.default
    flag = option.flag
    text = option.about.help
    container = typing.get_origin(kind)
    if container in (tuple, Mapping):
        kind = list[typing.get_args(kind)[0]] | None  # type: ignore[misc]
        default = None
        text += " Repeatable."
    if bool in (kind, *typing.get_args(kind)) and default is not False:
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
    declared = Option(flag, metavar=option.about.metavar, help=text, rich_help_panel=option.about.group)
    annotation = Annotated[kind, declared]  # type: ignore[valid-type]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
