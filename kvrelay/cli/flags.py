"""Flags and `KVRELAY_*` variables: makes them from settings classes, and rejects those that do not apply."""

import dataclasses
import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from kvrelay.cli.config_file import Argument, read_config
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_BOOTSTRAP_PORT, DEFAULT_PORT, flag, flag_name

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

HOST = flag("127.0.0.1", "The address to listen on.")
PORT = flag(DEFAULT_PORT, "The router's HTTP port.", min=0, max=65535)
BOOTSTRAP = flag(f"http://127.0.0.1:{DEFAULT_BOOTSTRAP_PORT}", "The bootstrap server's URL, or several with commas.")
REVISION = flag(None, "The branch, tag or commit of a --model on a hub. Default: its main branch.")
TLS_CA = flag(None, "A PEM file of the authorities that vouch for an https:// router. Default: the system's.")
_CONFIG = flag(None, "A YAML file of flags, as in `port: 8000`. Flags and variables override it.", envvar=None)
LOG_FORMAT = flag("text", "json makes each log line an object.")
T = TypeVar("T", bound="DataclassInstance")

_SWITCH_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class FlagCommand(TyperCommand):
    """A command that reads `--config`, and refuses a second value for a flag that takes one.

    The parser would silently keep the last. A flag overrides its variable, which overrides the file.
    """

    @cached_property
    def options(self) -> dict[str, Any]:
        """The command's options by flag."""
        return {option.opts[0]: option for option in self.params}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise StartupError(f"{option.opts[0]} is given {count} times, but takes one value")
        if path := values.get("config"):
            ctx.default_map = self.values_of(ctx, read_config(path))
        return super().parse_args(ctx, args)

    def values_of(self, ctx: Any, arguments: Iterable[Argument]) -> dict[str, Any]:
        """Checks the arguments as the parser would, and returns their values by the names of their settings."""
        values = {}
        for argument in arguments:
            if argument.flag == "--config":
                raise argument.error("one file cannot include another")
            if not (option := self.options.get(argument.flag)):
                hint = "".join(f" (did you mean {each}?)" for each in get_close_matches(argument.flag, self.options, 1))
                raise argument.error(f"`kvrelay {self.name}` has no flag {argument.flag[:80]}{hint}")
            if option.name in values:
                raise argument.error(f"{argument.flag} is given twice")
            values[option.name] = is_on(argument) if option.is_flag else _value_of(argument, option, ctx)
        return values


def is_on(switch: Argument) -> bool:
    text = " ".join(switch.values).lower() if switch.values else "true"
    if text not in _SWITCH_VALUES:
        raise switch.error(f"{switch.flag} is a switch, which is true or false")
    return _SWITCH_VALUES[text]


def _value_of(argument: Argument, option: Any, ctx: Any) -> Any:
    if not option.multiple and len(argument.values) != 1:
        raise argument.error(f"{argument.flag} takes one value")
    try:
        value = option.process_value(ctx, argument.values if option.multiple else argument.values[0])
    except typer.BadParameter as error:
        raise argument.error(f"{argument.flag}: {error.message.rstrip('.')}") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise argument.error(f"{argument.flag} must be a finite number")
    return value


def flag_of(settings: Any, name: str) -> Any:
    """One flag of a settings class, for a command that has no use for the others."""
    return next(field for field in dataclasses.fields(settings) if field.name == name)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a function into a Typer command with a flag and a `KVRELAY_*` variable for each setting.

    Each parameter of `command` either defaults to a `flag(...)`, or is a dataclass whose fields do.
    """
    options = [_option("config", str | None, _CONFIG)]
    classes: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            classes[name] = parameter.annotation
            options += [_option(field.name, field.type, field) for field in dataclasses.fields(parameter.annotation)]
        else:
            options.append(_option(name, parameter.annotation, parameter.default))

    def run(**values: Any) -> None:
        del values["config"]  # `FlagCommand` has read it
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):  # `nan` passes any bounds
                raise StartupError(f"{flag_name(name)} must be a finite number, not {value}")
        for name, kind in classes.items():
            values[name] = kind(**{field.name: values.pop(field.name) for field in dataclasses.fields(kind)})
        command(**values)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in options}
    return run


def _option(name: str, kind: Any, field: "dataclasses.Field[Any]") -> inspect.Parameter:
    """Help and errors name a variable only if it is set."""
    variable = f"KVRELAY_{name.upper()}"
    options = {"envvar": variable, "show_envvar": variable in os.environ, **field.metadata}
    option = typer.Option(flag_name(name), **options)
    annotation = Annotated[kind, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def expand_home(group: T) -> T:
    """Expands `~` in a settings object's paths. A shell does not expand it in --json=~/run.json."""
    paths: dict[str, Any] = {name: each.expanduser() for name, each in vars(group).items() if isinstance(each, Path)}
    return replace(group, **paths)


def given_flags(*groups: Any) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    values = ((field, getattr(group, field.name)) for group in groups for field in fields(group))
    return {field.name: value for field, value in values if value != field.default}


def check_tls_ca(tls_ca: str | None, urls: str) -> None:
    if tls_ca and "https://" not in urls:
        reject_flags(["tls_ca"], "without an https:// URL")


def reject_flags(names: Iterable[str], when: str) -> None:
    """Raises for the first of these flags that was typed, as it does not apply `when`."""
    for name in names:
        if f"KVRELAY_{name.upper()}" not in os.environ:  # a variable may be there for another command
            raise StartupError(f"{flag_name(name)} does not apply {when}")
