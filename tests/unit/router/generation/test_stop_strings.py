import random
import re

import pytest

from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.stop_strings import RegexTimeBudget, StopPatterns, StopStringMatcher

PATTERNS = [
    *(r"ab+c", r"a.*?cc", r"b{3}", r"(ab|ba)c", r"(a|b)\1c", r"(?i)ABC", r"[^a]c a", r"\n\n", r"(?s)c.{4}c"),
    *(r"^ab", r"(?m)^c", r"(?<=ab)c", r"a(?=bc)", r"\bcab", r"c \b", r"ab\B", r"c\n$", r"[\b\\b]b\\?c"),
]


def cutter(patterns, stops=(), keep=False, budget=None):
    return StopStringMatcher(list(stops), StopPatterns(patterns, budget or RegexTimeBudget()), keep)


def first_match(patterns, pieces):
    """As SGLang does it: all the text is searched after each token."""
    for count in range(1, len(pieces) + 1):
        text = "".join(pieces[:count])
        if found := [(*match.span(), pattern) for pattern in patterns if (match := re.search(pattern, text))]:
            return min(found)
    return None, None, None


@pytest.mark.parametrize("keep", [False, True])
def test_what_is_sent_is_what_a_search_of_the_whole_text_leaves(keep):
    draw, matches = random.Random(0), 0
    for _ in range(1500):
        patterns, stops = draw.sample(PATTERNS, draw.randint(1, 2)), draw.choice([[], ["cba"], ["aaba", "cca"]])
        pieces = ["".join(draw.choices("aabbcc \n", k=draw.randint(1, 3))) for _ in range(12)]
        each = cutter(patterns, stops, keep)
        sent = "".join(each.push(piece) for piece in pieces if not each.matched) + each.held
        start, end, matched = first_match(patterns + stops, pieces)
        assert (sent, each.matched) == ("".join(pieces)[: end if keep else start], matched), (patterns, pieces)
        matches += bool(matched)
    assert 500 < matches < 1400


def test_text_is_held_only_while_it_could_match():
    each = cutter([r"\d+\.\s"])
    assert [each.push(piece) for piece in ("a 1", "2.", "5 b", "3.", " ")] == ["a ", "", "12.5 b", "", ""]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "not a regular expression"),
        (r"\p{Nothing}", "not a regular expression"),
        ("a*", "empty text"),
        ("a{99999999999}", "repeats too much"),
        ("((a{999}){999}){999}", "repeats too much"),
        ("(" * 40 + "a" + ")+" * 40, "repeats too much"),
        ("(?x)(a{9 9 9 9}){9 9 9 9}", "flags"),
        ("(?r)a", "flags"),
        ("a(?R)", "recurse"),
    ],
)
def test_a_pattern_that_cannot_be_used_is_refused_by_name(pattern, cause):
    with pytest.raises(RequestError, match=f"`stop_regex`.*{cause}"):
        cutter([pattern])


@pytest.mark.parametrize("pattern", [r"(a|aa)+\1b\d", r"x(?P<self>(?&self)?a)|(?:a?){30}a{30}\d"])
def test_a_search_that_would_not_end_spends_the_time_of_the_whole_request(pattern):
    budget = RegexTimeBudget()
    with pytest.raises(RequestError, match="takes too long"):
        cutter([pattern], budget=budget).push("x" + "a" * 60 + "b!")
    assert budget.seconds <= 0


def test_a_long_match_is_within_the_time():
    each = cutter([r"(?s)<think>.*</think>"])
    sent = [each.push(piece) for piece in ["so <think>", *[" word"] * 2000, "</think>"]]
    assert ("".join(sent), bool(each.matched)) == ("so ", True)
