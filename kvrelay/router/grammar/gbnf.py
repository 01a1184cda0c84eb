"""Translates GBNF, the EBNF of llama.cpp and XGrammar, to Lark.

llguidance's own translator garbles `\\u` escapes, and fails on a rule that continues on the next line. It also leaves
`root` to a greedy lexer, under which `word "s"` never ends.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from graphlib import CycleError, TopologicalSorter

from kvrelay.router.grammar import lark

_Rules = dict[str, list[tuple[str, str]]]  # each rule's lexemes: the kind, and the text
# Sets of characters are bit masks. The lowest bit stands for the end of the answer.
_FirstCharacters = Callable[[str, str], int]

_END = 1
_PASSES = 8  # over each rule, at most, to bound the time
_FIRST_RULE = re.compile(r"(?:\s|#.*)*+[\w-]++\s*::=")
_LEXEME = re.compile(
    r"""(?P<blank>\s+|\#.*) | (?P<rule>[\w-]++)\s*::= | (?P<name>[\w-]+)
    | "(?P<string>(?:\\.|[^"\\])*+)" | \[(?P<set>(?:\\.|[^\]\\])*+)\]
    | (?P<operator>[()|*+?] | \{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<any>\.) | (?P<other>.)""",
    re.VERBOSE,
)
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def is_gbnf(text: str) -> bool:
    return bool(_FIRST_RULE.match(text))


def gbnf_to_lark(text: str) -> str:
    """Translates a grammar. A non-recursive rule becomes a terminal, which is fast, unless it could then never end."""
    rules = _read_rules(text)
    lark.check_links(sum(1 + lexemes.count(("operator", "(")) for lexemes in rules.values()), "rules and groups")
    uses = {name: {text for kind, text in lexemes if kind == "name"} for name, lexemes in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    regular = list(_without_recursion(uses))
    numbers = {name: at for at, name in enumerate(rules)}
    parsed = rules.keys() - regular
    if "root" in parsed:
        parsed |= _endless_lexemes(rules, regular, _first_characters(rules))
    terminals = {name: f"T_{numbers[name]}" for name in regular}
    names = terminals | {name: f"r_{numbers[name]}" for name in parsed}
    lines = [f"{terminals[name]}: {' '.join(_lark_lexemes(rules[name], terminals))}" for name in regular]
    lines += [f"{names[name]}: {' '.join(_lark_lexemes(rules[name], names))}" for name in rules if name in parsed]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(text: str) -> _Rules:
    rules: _Rules = {}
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
    """The rules that lead to no recursion, each after those that it uses."""
    order = TopologicalSorter(uses)
    with suppress(CycleError):  # the sorter still yields every rule that depends on no cycle
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _lark_lexemes(lexemes: list[tuple[str, str]], names: dict[str, str]) -> Iterator[str]:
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
                previous = _character_class(text)
            case "any":
                previous = "/(?s:.)/"
            case _:
                previous = "".join(text.split())
        yield previous


def _first_characters(rules: _Rules) -> _FirstCharacters:
    """The FIRST set of each string and set, as a bit mask. A bit is a run of code points that none tells apart."""
    atoms = {atom for lexemes in rules.values() for atom in lexemes if atom[0] in ("string", "set")}
    ranges = {(kind, text): _ranges(text) if kind == "set" else _first_range(text) for kind, text in atoms}
    edges = sorted({0, *(edge for each in ranges.values() for low, high in each for edge in (low, high + 1))})
    bits, everything = {edge: at + 1 for at, edge in enumerate(edges)}, (2 << len(edges)) - 2

    @cache
    def first_characters(kind: str, text: str) -> int:
        mask = 0
        for low, high in ranges.get((kind, text), ()):
            mask |= max(0, (1 << bits[high + 1]) - (1 << bits[low]))
        return everything & ~mask if kind == "any" or (kind == "set" and text.startswith("^")) else mask

    return first_characters


def _first_range(string: str) -> list[tuple[int, int]]:
    first = re.match(f"(?s){_ESCAPE}|.", string)
    return [(code := ord(_character(first[0])), code)] if first else []


def _ranges(text: str) -> list[tuple[int, int]]:
    members = re.findall(rf"(?s)({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", text.removeprefix("^"))
    return [(ord(_character(low)), ord(_character(high or low))) for low, high in members]


def _character_class(text: str) -> str:
    """A character class as a regex. Characters go by code point, as many are special in a regex but not in GBNF."""
    ranges = (rf"\x{{{low:x}}}" + (rf"-\x{{{high:x}}}" if high != low else "") for low, high in _ranges(text))
    return f"/[{'^' * text.startswith('^')}{''.join(ranges)}]/"


def _character(written: str) -> str:
    if len(written) > 2:
        # clamped: `chr` raises ValueError here, but OverflowError far above
        return chr(min(int(written[2:], 16), 0x110000))
    if len(written) == 2 and written[1].isalnum() and written[1] not in _CONTROLS:
        raise ValueError(f"{written} is not an escape of GBNF")
    return _CONTROLS.get(written[1], written[1]) if len(written) == 2 else written


@dataclass(slots=True)
class _Item:
    """A string, a set, a rule's name, or a group of alternatives, with any repetition."""

    name: str = ""
    group: "list[list[_Item]] | None" = None
    is_optional: bool = False
    repeats: bool = False  # without a bound
    is_nullable: bool = False
    first: int = 0
    absorbs: int = 0  # the characters that can extend it without a bound, once it is complete


def _endless_lexemes(rules: _Rules, regular: list[str], first_characters: _FirstCharacters) -> set[str]:
    """The `regular` rules that cannot be lexemes, as somewhere they absorb every character that may follow them.

    llguidance's lexer takes the longest match. As a lexeme, `word ::= [a-z]+` would never end in `word "s"`. FIRST and
    FOLLOW sets find such rules. `regular` lists each rule after those that it uses, and does not have `root`.
    """
    trees = {name: _parse(iter(lexemes), first_characters) for name, lexemes in rules.items()}
    lexemes = set(regular)
    recursive = [name for name in rules if name not in lexemes]
    for name in [*regular, *recursive[::-1] * _PASSES]:
        _summarize(trees[name], trees)
    follow, pending = {"root": {_END}}, [("root", _END)]  # a rule has a FOLLOW set for each place where it is used
    for name, after_rule in pending:
        for used, after in _uses(trees[name], after_rule):
            is_parsed = used not in lexemes or (after and not after & ~trees[used].absorbs)
            if is_parsed and after not in (known := follow.setdefault(used, set())) and len(known) < _PASSES:
                known.add(after)
                pending.append((used, after))
    return follow.keys() & lexemes


def _parse(lexemes: Iterator[tuple[str, str]], first_characters: _FirstCharacters) -> _Item:
    """Parses up to the end of a group. Anything malformed is left for llguidance to refuse."""
    group: list[list[_Item]] = [[]]
    for kind, text in lexemes:
        if kind == "name":
            group[-1].append(_Item(name=text))
        elif kind != "operator":
            group[-1].append(_Item(is_nullable=kind == "string" and not text, first=first_characters(kind, text)))
        elif text == "(":
            group[-1].append(_parse(lexemes, first_characters))
        elif text == ")":
            break
        elif text == "|":
            group.append([])
        elif group[-1]:
            least, comma, most = "".join(text.split()).strip("{}").partition(",")
            group[-1][-1].is_optional |= least in ("*", "?") or not least.strip("0")
            group[-1][-1].repeats |= least in ("*", "+") or bool(comma and not most)
    return _Item(group=group)


def _summarize(item: _Item, trees: dict[str, _Item]) -> None:
    """Computes the item's `is_nullable`, `first` and `absorbs` from those of its parts."""
    if item.name:
        rule = trees[item.name]
        item.is_nullable, item.first, item.absorbs = rule.is_nullable, rule.first, rule.absorbs
    for sequence in item.group or ():
        is_nullable, absorbs = True, 0
        for inner in sequence:
            _summarize(inner, trees)
            item.first |= inner.first if is_nullable else 0
            absorbs = inner.absorbs | (absorbs if inner.is_nullable else 0)
            is_nullable &= inner.is_nullable
        item.is_nullable |= is_nullable
        item.absorbs |= absorbs
    item.is_nullable |= item.is_optional
    item.absorbs |= item.first if item.repeats else 0


def _uses(item: _Item, after: int) -> Iterator[tuple[str, int]]:
    """Each use of a rule, with the characters that may follow it there."""
    after |= item.first if item.repeats else 0
    if item.name:
        yield item.name, after
    for sequence in item.group or ():
        following = after
        for inner in reversed(sequence):
            yield from _uses(inner, following)
            following = inner.first | (following if inner.is_nullable else 0)
