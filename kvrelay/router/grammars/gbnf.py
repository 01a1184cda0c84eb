"""Translates GBNF, the EBNF of llama.cpp and XGrammar, to Lark.

llguidance's own translator garbles `\\u` escapes and knows no rule that goes on in the next line. It also leaves `root`
to a greedy lexer, under which `word "s"` never ends.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from kvrelay.router.grammars import lark

_FIRST_RULE = re.compile(r"(?:\s|#.*)*+[\w-]++\s*::=")
_LEXEME = re.compile(
    r"""(?P<blank>\s+|\#.*) | (?P<rule>[\w-]++)\s*::= | (?P<name>[\w-]+)
    | "(?P<string>(?:\\.|[^"\\])*+)" | \[(?P<set>(?:\\.|[^\]\\])*+)\]
    | (?P<operator>[()|*+?] | \{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<any>\.) | (?P<other>.)""",
    re.VERBOSE,
)
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))

Rules = dict[str, list[tuple[str, str]]]  # each rule's lexemes: the kind, and the text


def is_gbnf(text: str) -> bool:
    return bool(_FIRST_RULE.match(text))


def from_gbnf(text: str) -> str:
    """A rule that leads to no recursion becomes a terminal, which is matched exactly and fast."""
    rules = _read(text)
    lark.check_links(sum(1 + lexemes.count(("operator", "(")) for lexemes in rules.values()), "rules and groups")
    uses = {name: {text for kind, text in lexemes if kind == "name"} for name, lexemes in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    regular = set(_without_recursion(uses))
    names = {name: f"{'T' if name in regular else 'r'}_{at}" for at, name in enumerate(rules)}
    lines = (f"{names[name]}: {' '.join(_written(lexemes, names))}" for name, lexemes in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _read(text: str) -> Rules:
    rules: Rules = {}
    lexemes: list[tuple[str, str]] = []
    for found in _LEXEME.finditer(text):
        kind = str(found.lastgroup)
        if kind == "other" or (kind == "rule" and found[kind] in rules):
            line, what = text.count("\n", 0, found.start()) + 1, "a second rule" if kind == "rule" else "unexpected"
            raise ValueError(f"{what} {found[kind]!r} in line {line}")
        if kind == "rule":
            lexemes = rules[found[kind]] = []
        elif kind != "blank":
            lexemes.append((kind, found[kind]))
    return rules


def _without_recursion(uses: dict[str, set[str]]) -> Iterator[str]:
    order = TopologicalSorter(uses)
    with suppress(CycleError):  # it still gives all that no cycle holds up
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _written(lexemes: list[tuple[str, str]], names: dict[str, str]) -> Iterator[str]:
    previous = "|"
    for kind, text in [*lexemes, ("operator", "")]:
        if kind == "operator" and text in ("|", ")", "") and previous in ("|", "("):
            yield '""'
        match kind:
            case "name":
                previous = names[text]
            case "string":
                previous = lark.quoted(re.sub(_ESCAPE, lambda found: _character(found[0]), text))
            case "set":
                previous = _set(text)
            case "any":
                previous = "/(?s:.)/"
            case _:
                previous = "".join(text.split())
        yield previous


def _set(text: str) -> str:
    """Characters go by number, as a regex gives a meaning to many that GBNF does not."""
    members = re.findall(rf"(?s)({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", text.removeprefix("^"))
    ranges = ("-".join(rf"\x{{{ord(_character(end)):x}}}" for end in ends if end) for ends in members)
    return f"/[{'^' * text.startswith('^')}{''.join(ranges)}]/"


def _character(written: str) -> str:
    if len(written) > 2:
        return chr(min(int(written[2:], 16), 0x110000))  # one too many is a ValueError, and far too many is not
    if len(written) == 2 and written[1].isalnum() and written[1] not in _CONTROLS:
        raise ValueError(f"{written} is not an escape of GBNF")
    return _CONTROLS.get(written[1], written[1]) if len(written) == 2 else written
