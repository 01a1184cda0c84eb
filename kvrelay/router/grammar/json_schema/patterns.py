"""A schema's regexes and formats: their translation for llguidance, simple complements, and questions about them.

Validators disagree on details, such as whether `\\w` matches `é`. A narrow translation matches only what ECMAScript and
Python both match, and a wide one whatever either of them matches.
"""

import re
from collections.abc import Iterable
from functools import cache
from math import inf
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS
from kvrelay.router.grammar.json_schema.constraints import Constraints
from kvrelay.router.grammar.json_schema.time_limit import check_time

_MAX_EXAMINED_CHARACTERS = 2048  # of the patterns or the text in one question to llguidance
_LIMITS = LLParserLimits(initial_lexer_fuel=50_000, step_lexer_fuel=50_000, max_lexer_states=5000, verbose_errors=False)

_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:(?:[1-9][0-9]{{3}}|0[1-9][0-9]{{2}}|00[1-9][0-9]|000[1-9])-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_URI_CHARACTER = "[a-zA-Z0-9._~!$&()*+,;=@-]|%[0-9a-fA-F]{2}"
_URI_REFERENCE = (
    "(?:(?:[a-zA-Z][a-zA-Z0-9+.-]*:)?//(?:[a-zA-Z0-9.-]+(?::[0-9]{1,4})?)?(?:/(?:C|[:/])*)?"  # with a host
    "|(?:[a-zA-Z][a-zA-Z0-9+.-]*:(?:C|:)+|/?(?:C)+)(?:/(?:C|[:/])*)?|/)?"  # without one
    r"(?:\?(?:C|[:/?])*)?(?:#(?:C|[:/?])*)?"
).replace("C", _URI_CHARACTER)
_VARIABLE = r"[a-zA-Z0-9_]+(?:\*|:[1-9][0-9]?)?"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_REGEX_ESCAPE = r"\\[dDwWsSnt^$\\.*+?()\[\]{}|/]"
_REGEX_CLASS = rf"\[\^?(?:a-[fz]|A-[FZ]|[01]-9|[a-zA-Z0-9 _.,:;/@#%+*?!=<>()$'\x22]|{_REGEX_ESCAPE})+-?\]"
_REGEX_ATOM = rf"[^\x00-\x1f^$\\*+?()\[\]{{}}|]|{_REGEX_ESCAPE}|{_REGEX_CLASS}"
_REGEX_RANGE = "|".join(f"{low},[{low}-9]" for low in range(10)) + "|[0-9],[1-9][0-9]{1,2}|[0-9]{1,3},?"
_REGEX_REPEAT = rf"(?:[*+?]|\{{(?:{_REGEX_RANGE})\}})\??"


def _regexes(depth: int) -> str:
    """A pattern for regexes that are valid in both ECMAScript and Python, with groups nested up to this depth."""
    group = rf"|\((?:\?:)?{_regexes(depth - 1)}\)" if depth else ""
    return f"(?:(?:{_REGEX_ATOM}{group})(?:{_REGEX_REPEAT})?|[|^$])*"


# The formats that llguidance lacks or gets wrong. It allows 29 February in any year, the year 0 and a 60th second.
FORMAT_PATTERNS = {
    "uri-reference": f"^{_URI_REFERENCE}$",
    "iri-reference": f"^{_URI_REFERENCE}$",
    "uri-template": f"^(?:{_URI_CHARACTER}|[:/?#]|\\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\\}})*$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]?)(?:#|{_POINTER})$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "regex": f"^{_regexes(depth=2)}$",
    "idn-hostname": r"^[a-z0-9]+(?:[.-][a-z0-9]+)*$",  # beside `hostname`; two hyphens in a row may start Punycode
}
FORMAT_SUBSETS = {"iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
# For a format, a pattern that matches whatever any validator takes for that format.
WIDE_FORMATS = {
    "date": r"^\d{4}-\d\d-\d\d$",
    "time": r"^\d\d:\d\d:\d\d",
    "date-time": r"^\d{4}-\d\d-\d\d[Tt ]\d",
    "duration": "^[-+]?P",
    "email": "@",
    "hostname": "^[^:/@ ]*$",
    "ipv4": r"^\d+\.\d+\.\d+\.\d+$",
    "ipv6": "^[0-9a-fA-F]*:[0-9a-fA-F]*:",
    "uri": "^[a-zA-Z][a-zA-Z0-9+.-]*:",
    "uuid": "^.{8}-.{4}-.{4}-.{4}-",
}
ENFORCED_FORMATS = {*FORMAT_PATTERNS, *FORMAT_SUBSETS, *WIDE_FORMATS}

_ESCAPE = r"\\(?:[pPxu]\{[\w=^ -]{1,64}\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)"
_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*+\]?"
_TOKEN = re.compile(rf"\[\^\](?![^\[\]]*+\])|{_CLASS}|{_ESCAPE}|\(\?<?[=!]|\{{\d*+,?\d*+\}}|.", re.DOTALL)
_CLASS_ITEM = re.compile(
    rf"(\\[dwsDWS]|\\[pP]\{{[^}}]{{1,64}}\}})|({_ESCAPE}|.)(?:-(?!\\[dwsDWSpP])({_ESCAPE}|.))?", re.S
)
_SPACES = r"\s\x1c-\x1f\ufeff"
_NARROW = {r"\D": r"\P{Nd}", r"\W": r"[^\w\x{80}-\x{10ffff}]", r"\S": f"[^{_SPACES}]", r"\s": r"[\s&&[^\x85]]"}
_WIDE = {r"\d": r"[\d\x{660}-\x{10ffff}]", r"\w": r"[\w\x{80}-\x{10ffff}]", r"\s": f"[{_SPACES}]", r"\S": r"[\S\x85]"}
_SPELLINGS = {r"\<": "<", r"\>": ">", r"\0": r"\x00", r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "{}": r"\{\}"}
_SPELLINGS |= dict.fromkeys(["[^]", r"[\s\S]", r"[\S\s]", r"[\w\W]", r"[\d\D]"], "(?s:.)")
_UNSUPPORTED = re.compile(r"\\[bBk1-9]|\(\?<?[=!]")
_ONE_CLASS = r"\[(?:\\.|[^\[\]\\]|\[(?:\\.|[^\[\]\\])*+\])*+\]"
_LITERAL = r"(?:[\w ,:;/@#%=-]|\\[^\w\s])"


def translate(pattern: str, is_wide: bool) -> str:
    """The pattern in llguidance's syntax. Raises `ValueError` if that has no equivalent."""

    def translated(token: str) -> str:
        if token in _SPELLINGS:
            return _SPELLINGS[token]
        if token[0] == "[" and token[-1] == "]":
            return _translate_class(token, is_wide)
        if _UNSUPPORTED.fullmatch(token):
            raise ValueError(f"has `{token}`; look-around, word boundaries and back-references are not supported")
        if token == "$" and is_wide:
            return r"\n?$"
        return (_WIDE if is_wide else _NARROW).get(token, token)

    return "".join(map(translated, _TOKEN.findall(pattern)))


def _translate_class(token: str, is_wide: bool) -> str:
    """Escapes what only Rust's syntax takes for nested classes and set operations."""
    if re.search(r"\[:\^?[a-z]{1,6}:\]", token):
        raise ValueError("has a POSIX class, which validators read in different ways")
    opener = "[^" if token[1] == "^" else "["
    sets = _WIDE if is_wide == (opener == "[") else _NARROW

    def character(text: str) -> str:
        return (
            f"\\{text}"
            if text in "[]&~-^"
            else {r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">"}.get(text, text)
        )

    items = (
        sets.get(named, named) or character(first) + (f"-{character(last)}" if last else "")
        for named, first, last in _CLASS_ITEM.findall(token[len(opener) : -1])
    )
    return f"{opener}{''.join(items)}]"


def split_lookaheads(pattern: str) -> tuple[list[str], list[str]]:
    """Splits `^(?=a)(?!b)c` into the patterns that must match, `^a` and `^c`, and those that must not, `^b`."""
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern], []
    tokens, depth, start = _TOKEN.findall(pattern), 0, 1
    found: dict[str, list[str]] = {"(?=": [], "(?!": []}
    for at, token in enumerate(tokens):
        depth += (token[0] == "(") - (token == ")")
        if token == "|" and not depth:
            return [pattern], []
        if token == ")" and not depth and tokens[start] in found:
            inner = "".join(tokens[start + 1 : at])
            found[tokens[start]].append(f"^(?:{inner})" if "|" in inner else "^" + inner.removeprefix("^"))
            start = at + 1
    return [*found["(?="], "^" + "".join(tokens[start:])], found["(?!"]


def complement(wide_pattern: str) -> str | None:
    """A pattern for the strings that a simple pattern does not match, or None if it is not simple."""
    if found := re.fullmatch(rf"\^({_LITERAL}+)(?:\.\*)?", wide_pattern):
        return none_of([re.sub(r"\\(.)", r"\1", found[1])], are_prefixes=True)
    if found := re.fullmatch(rf"\^({_ONE_CLASS})[*+]\\n\?\$", wide_pattern):
        return rf"[^{found[1]}\n]"
    if found := re.fullmatch(rf"(?:\^?\.\*)?({_ONE_CLASS}|{_LITERAL})", wide_pattern):
        return f"^[^{escape(found[1]) if len(found[1]) == 1 else found[1]}]*$"
    return None


def none_of(texts: Iterable[str], are_prefixes: bool = False) -> str:
    """A pattern for the strings that are none of the texts or, with `are_prefixes`, that start with none of them."""
    ends = set(texts)
    if sum(len(text) ** 2 for text in ends) > 2 * MAX_GRAMMAR_CHARACTERS:  # each prefix is spelled out
        raise ValueError("the strings that the schema excludes are too long")
    following: dict[str, set[str]] = {text: set() for text in sorted(ends)}
    for text in sorted(ends):
        for at, character in enumerate(text):
            following.setdefault(text[:at], set()).add(character)
    options = []
    for prefix, characters in following.items():
        other = f"[^{escape(''.join(sorted(characters)))}]" if characters else "."
        if prefix not in ends:
            options.append(f"{escape(prefix)}(?:{other}.*)?")
        elif not are_prefixes:
            options.append(f"{escape(prefix)}{other}.*")
    return f"^(?s:{'|'.join(options)})$"


def escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)


def string_schema(constraints: Constraints) -> dict[str, Any]:
    """The schema, for llguidance, of the strings that meet the length, patterns and formats."""
    schema: dict[str, Any] = {"type": "string"}
    if constraints.min_length:
        schema["minLength"] = constraints.min_length
    if constraints.max_length < inf:
        schema["maxLength"] = constraints.max_length
    parts = [{"pattern": each} for each in constraints.patterns] + [{"format": each} for each in constraints.formats]
    return schema | ({"allOf": parts} if len(parts) > 1 else parts[0] if parts else {})


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class StringMatchers:
    """Answers questions about patterns with llguidance, which never backtracks and limits its own work."""

    def __init__(self) -> None:
        self._matchers: dict[bytes, LLMatcher | None] = {}

    def is_empty(self, constraints: Constraints) -> bool:
        """Whether it is certain that no string meets the constraints."""
        matcher = self._matcher(constraints)
        return matcher is not None and "JSON schema: Unsatisfiable schema" in matcher.get_error()

    def matches(self, constraints: Constraints, text: str) -> bool | None:
        """Whether the text meets the constraints, or None if that is not known."""
        if self.is_empty(constraints):
            return False
        matcher = self._matcher(constraints)
        if matcher is None or matcher.is_error() or len(text) > _MAX_EXAMINED_CHARACTERS:
            return None
        tokens = list(msgspec.json.encode(text).replace(b"\x7f", rb"\u007f"))
        count = matcher.validate_tokens(tokens)
        return None if matcher.is_error() else count == len(tokens)

    def _matcher(self, constraints: Constraints) -> LLMatcher | None:
        check_time()
        schema = msgspec.json.encode(string_schema(constraints))
        # To fold the case of a large class takes milliseconds.
        weight = 16 if re.search(rb"\(\?[a-zA-Z]{0,8}i", schema) else 1
        if schema not in self._matchers and len(schema) * weight <= _MAX_EXAMINED_CHARACTERS:
            grammar = f"start: %json {schema.decode()}"
            self._matchers[schema] = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)
        return self._matchers.get(schema)
