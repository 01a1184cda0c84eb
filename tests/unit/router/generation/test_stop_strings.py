"""Stop strings and `stop_regex`."""

import random
import re

import pytest

from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.stop_strings import RegexTimeBudget, StopPatterns, StopStringMatcher

PATTERNS = [
    *(r"ab+c", r"a.*?cc", r"b{3}", r"(ab|ba)c", r"(a|b)\1c", r"(?i)ABC", r"[^a]c a", r"\n\n", r"(?s)c.{4}c"),
    *(r"^ab", r"(?m)^c", r"(?<=ab)c", r"a(?=bc)", r"\bcab", r"c \b", r"ab\B", r"c\n$", r"[\b\\b]b\\?c"),
]


def matcher(patterns, stops=(), keep=False, budget=None):
    return StopStringMatcher(list(stops), StopPatterns(patterns, budget or RegexTimeBudget()), keep)


def first_match(patterns, chunks):
    """As SGLang does it: all the text is searched after each token."""
    for count in range(1, len(chunks) + 1):
        text = "".join(chunks[:count])
        if found := [(*match.span(), pattern) for pattern in patterns if (match := re.search(pattern, text))]:
            return min(found)
    return None, None, None


@pytest.mark.parametrize("keep", [False, True])
def test_what_is_sent_is_what_a_search_of_the_whole_text_leaves(keep):
    draw, matches = random.Random(0), 0
    for _ in range(1500):
        patterns, stops = draw.sample(PATTERNS, draw.randint(1, 2)), draw.choice([[], ["cba"], ["aaba", "cca"]])
        chunks = ["".join(draw.choices("aabbcc \n", k=draw.randint(1, 3))) for _ in range(12)]
        each = matcher(patterns, stops, keep)
        sent = "".join(each.push(chunk) for chunk in chunks if not each.matched) + each.held
        start, end, matched = first_match(patterns + stops, chunks)
        assert (sent, each.matched) == ("".join(chunks)[: end if keep else start], matched), (patterns, chunks)
        matches += bool(matched)
    assert 500 < matches < 1400


def test_text_is_held_only_while_it_could_match():
    each = matcher([r"\d+\.\s"])
    assert [each.push(chunk) for chunk in ("a 1", "2.", "5 b", "3.", " ")] == ["a ", "", "12.5 b", "", ""]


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
        matcher([pattern])


@pytest.mark.parametrize("pattern", [r"(a|aa)+\1b\d", r"x(?P<self>(?&self)?a)|(?:a?){30}a{30}\d"])
def test_a_search_that_would_not_end_spends_the_time_of_the_whole_request(pattern):
    budget = RegexTimeBudget()
    with pytest.raises(RequestError, match="takes too long"):
        matcher([pattern], budget=budget).push("x" + "a" * 60 + "b!")
    assert budget.seconds <= 0


def test_a_long_match_is_within_the_time():
    each = matcher([r"(?s)<think>.*</think>"])
    sent = [each.push(chunk) for chunk in ["so <think>", *[" word"] * 2000, "</think>"]]
    assert ("".join(sent), bool(each.matched)) == ("so ", True)


@pytest.mark.parametrize(
    ("stops", "chunks", "sent", "matched"),
    [
        (["ab"], ["ab", "c"], [""], "ab"),
        (["ab"], ["xa", "bc"], ["x", ""], "ab"),
        (["ab"], ["xa", "a", "c"], ["x", "a", "ac"], None),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", ""], "aab"),
        (["cd", "bcde"], ["abcdef"], ["a"], "bcde"),
    ],
)
def test_no_fragment_of_a_stop_string_gets_through(stops, chunks, sent, matched):
    each = StopStringMatcher(stops)
    assert ([each.push(chunk) for chunk in chunks if not each.matched], each.matched) == (sent, matched)
