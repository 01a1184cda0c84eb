"""Makes flags and `KVRELAY_*` variables out of a command's parameters and settings classes."""

import dataclasses
import inspect
import logging
import math
import os
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvrelay.cli.logs import JsonLines, TextLines
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_BOOTSTRAP_PORT, DEFAULT_PORT, LogFormat, flag, spelt

HOST = flag("127.0.0.1", "The address to listen on.")
PORT = flag(DEFAULT_PORT, "The router's HTTP port.", min=0, max=65535)
BOOTSTRAP = flag(f"http://127.0.0.1:{DEFAULT_BOOTSTRAP_PORT}", "The bootstrap server's URL, or several with commas.")
LOG_FORMAT = flag("text", "json makes each log line an object.")


class NoRepeatedFlags(TyperCommand):
    """A command that refuses a second value for a flag that takes one. The parser would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise StartupError(f"{option.opts[0]} is given {count} times, but takes one value")
        return super().parse_args(ctx, args)


def same_as(settings: Any, name: str) -> Any:
    """One flag of a settings class, for a command that has no use for the others."""
    return next(field for field in dataclasses.fields(settings) if field.name == name)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a function into a Typer command with a flag and a `KVRELAY_*` variable for each setting.

    Each parameter of `command` either defaults to a `flag(...)`, or is a dataclass whose fields do.
    """
    options: list[inspect.Parameter] = []
    classes: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            classes[name] = parameter.annotation
            options += [_option(field.name, field.type, field) for field in dataclasses.fields(parameter.annotation)]
        else:
            options.append(_option(name, parameter.annotation, parameter.default))

    def run(**values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):  # `nan` passes any bounds
                raise StartupError(f"{spelt(name)} must be a finite number, not {value}")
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
    option = typer.Option(spelt(name), **options)
    annotation = Annotated[kind, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def log_as(part: str, log_format: LogFormat = "text") -> None:
    """Sends kvrelay's log to standard error, with the process's name `part` on each line."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(part) if log_format == "json" else TextLines(part))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(log_format == "json")
    logging.getLogger("kvrelay").setLevel(logging.INFO)
