"""Finds the rules of a GBNF grammar that cannot be lexemes, from their FIRST and FOLLOW sets.

llguidance's lexer takes the longest text that it can. As a lexeme, `word ::= [a-z]+` would never end in `word "s"`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

Rules = dict[str, list[tuple[str, str]]]  # each rule's lexemes: the kind, and the text
# Sets of characters are bit masks. The lowest bit stands for the end of the answer.
FirstCharacters = Callable[[str, str], int]

_END = 1
_PASSES = 8  # over each rule, at most, to bound the time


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


def endless_lexemes(rules: Rules, regular: list[str], first_characters: FirstCharacters) -> set[str]:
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


def _parse(lexemes: Iterator[tuple[str, str]], first_characters: FirstCharacters) -> _Item:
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
