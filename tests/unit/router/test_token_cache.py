import random
import re

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from kvrelay.router import token_cache
from kvrelay.router.token_boundaries import boundary_tokens, find_word_ends
from kvrelay.router.token_cache import TokenCache

LETTERS = "<>ab ▁"


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(token_cache, "PIECE_CHARACTERS", 2)


def random_tokenizer(dice):
    """Its added tokens overlap and have every flag, and it treats the start of a text in one of the usual ways."""
    merges = [(first, second) for first in LETTERS for second in LETTERS]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate([*LETTERS, *map("".join, merges)])}, merges))
    if scheme := dice.choice(["first", "always", None]):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=dice.random() < 0.5)
    else:
        tokenizer.normalizer = dice.choice([normalizers.Prepend("▁"), normalizers.Strip(left=False)])
    for _ in range(4):
        flags = {name: dice.random() < 0.2 for name in ("lstrip", "rstrip", "single_word", "normalized")}
        name = dice.choice("<<>a") + "".join(dice.choices("<>ab ", k=dice.randint(0, 3)))
        tokenizer.add_tokens([AddedToken(name, **flags)])
    return tokenizer


def test_a_text_in_pieces_has_the_ids_of_the_whole():
    dice, cuts = random.Random(0), 0
    for _ in range(1000):
        tokenizer = random_tokenizer(dice)
        added = tokenizer.get_added_tokens_decoder().values()
        boundary = "|".join(map(re.escape, sorted(boundary_tokens(added)))) or "(?!)"
        word_ends, text = find_word_ends(tokenizer), ""
        cache = TokenCache(lambda texts, of=tokenizer: [of.encode(each).ids for each in texts], word_ends, boundary)
        for _ in range(3):
            text += "".join(dice.choices([*"<>ab ", *(token.content for token in added)], k=8))
            assert cache.encode(text, "") == tokenizer.encode(text).ids, (text, added)
        cuts += len(re.findall(boundary, text))
    assert cuts > 1000


@pytest.fixture
def tokenized():
    """A function that sends a text through one cache, and returns the part that was not found there."""
    missed = []

    def encode_batch(texts):
        missed[:] = texts
        return [[*text.encode()] for text in texts]

    def tokenize(text, salt=""):
        assert cache.encode(text, salt) == [*text.encode()]
        return "".join(missed)

    cache = TokenCache(encode_batch, tokens="<")
    return tokenize


def test_a_piece_is_found_only_after_the_same_text_and_under_the_same_salt(tokenized):
    assert tokenized("<a<b<c") == "<a<b<c"
    assert tokenized("<a<b<c<d") == "<d"
    assert tokenized("<a<x<c<d") == "<x<c<d"
    assert tokenized("<a<b<c", "salt") == "<a<b<c"
    assert tokenized("<a<b<c") == ""


def test_a_full_cache_drops_the_end_of_the_least_recent_text(tokenized, monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_CACHE_BYTES", 24_000)  # for four of these pieces
    a, b, c, d, e = ("<" + letter * 1000 for letter in "abcde")
    assert [tokenized(text) for text in (a + b, c + d, a + b, e)] == [a + b, c + d, "", e]
    assert [tokenized(text) for text in (a + b, c + d)] == ["", d]
