"""Translates a structural tag: free text, in which a trigger commits the model to one of some structures."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay.router.grammars import lark

MAX_STRUCTURES = 256

Delimiter = Annotated[str, Meta(max_length=1024)]


class Structure(Struct):
    begin: Delimiter
    schema: lark.Schema
    end: Delimiter


class Tag(Struct):
    """Free text, in which a trigger commits the model to one of the structures."""

    structures: Annotated[list[Structure], Meta(min_length=1, max_length=MAX_STRUCTURES)]
    triggers: Annotated[list[Delimiter], Meta(min_length=1, max_length=MAX_STRUCTURES)]


def from_tag(fields: dict[str, Any], markers: lark.Markers) -> str:
    if fields.get("format") is not None:
        raise ValueError("`format` is not supported; give `structures` and `triggers`")
    if fields.get("at_least_one"):
        raise ValueError("`at_least_one` is not supported")
    lark.within_limit(lark.quoted(fields))
    tag = msgspec.convert(fields, Tag)
    triggers = list(dict.fromkeys(tag.triggers))
    for trigger in triggers:
        if not (trigger and any(each.begin.startswith(trigger) for each in tag.structures)):
            raise ValueError(f"the trigger {trigger!r} is empty, or starts no `begin`")
    rules = [f"trigger_{at}[lazy]: TEXT {lark.quoted(trigger)}" for at, trigger in enumerate(triggers)]
    alternatives = []
    for index, each in enumerate(tag.structures):
        matching = [at for at, trigger in enumerate(triggers) if each.begin.startswith(trigger)]
        if len(matching) != 1:
            raise ValueError(f"the `begin` {each.begin!r} must start with exactly one of `triggers`")
        rules.append(f"body_{index}: {lark.json(each.schema)} {lark.literal(each.end, markers)}")
        rest = each.begin.removeprefix(triggers[matching[0]])
        alternatives.append(f"trigger_{matching[0]} {lark.literal(rest, markers)} body_{index}")
        if each.begin.startswith(tuple(markers)):
            alternatives.append(f"TEXT {lark.literal(each.begin, markers)} body_{index}")
    return "\n".join([f"start: ({' | '.join(alternatives)})* TEXT", lark.TEXT, *rules])
