"""Tells which flags were given, so that a command can refuse those that do not apply."""

import os
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kvrelay.protocol.errors import StartupError
from kvrelay.settings import spelt

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


def at_home(group: T) -> T:
    """Expands `~` in a settings object's paths. A shell does not expand it in --json=~/run.json."""
    paths: dict[str, Any] = {name: each.expanduser() for name, each in vars(group).items() if isinstance(each, Path)}
    return replace(group, **paths)


def given(*groups: Any) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    values = ((field, getattr(group, field.name)) for group in groups for field in fields(group))
    return {field.name: value for field, value in values if value != field.default}


def refuse(names: Iterable[str], when: str) -> None:
    """Raises for the first of these flags that was typed, as it does not apply `when`."""
    for name in names:
        if f"KVRELAY_{name.upper()}" not in os.environ:  # a variable may be there for another command
            raise StartupError(f"{spelt(name)} does not apply {when}")
