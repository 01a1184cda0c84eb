"""A text that is cut at every word's end has the ids of the whole, for real tokenizers and for each known kind."""

import random
import re
import sys

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from kvrelay.router import token_cache
from kvrelay.router.token_boundaries import (
    LETTERS,
    NO_WORD_ENDS,
    PATTERNS_WITHIN_WORDS,
    SEPARATORS,
    WORD_PATTERNS,
    find_word_ends,
)
from kvrelay.router.token_cache import TokenCache
from tests.support.models import SMOLLM

PARTS = [
    *SEPARATORS * 2,
    *"abeAB19./<>'-_\t\r▁中文の한яéΣİ½\u0301\u00a0\u3000\u200b\u1100\u1161\U0001f600",
    *["  ", "\n\n", "\r\n", "the", " the", "ing", "'s", "'ll", "1234", "Ab"],
]
MARK_SPACES = normalizers.Replace(" ", "▁")
SPELL_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.fixture(autouse=True)
def cut_wherever_possible(monkeypatch):
    monkeypatch.setattr(token_cache, "PIECE_CHARACTERS", 1)


def count_cuts(tokenizer, dice, conversations=30):
    """Compares the ids of growing texts with the tokenizer's own. Returns the number of cuts in their last turns."""

    def encode_batch(texts):
        return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    word_ends, cuts = find_word_ends(tokenizer), 0
    cache = TokenCache(encode_batch, word_ends)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    for _ in range(conversations):
        text, parts = "", PARTS + dice.sample(added, min(4, len(added))) * 2
        for _ in range(3):
            text += "".join(dice.choices(parts, k=50))
            assert cache.encode(text, "") == encode_batch([text])[0], text
        cuts += len(re.findall(word_ends.pattern, text))
    return cuts


def trained(normalizer=None, pre_tokenizer=None, *, split_for_training=None, **options):
    """A BPE tokenizer that merges whatever its pre-tokenizer leaves together, or `split_for_training` does."""
    dice, tokenizer = random.Random(0), Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, split_for_training or pre_tokenizer
    texts = ("".join(dice.choices(PARTS, k=20)) for _ in range(300))
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, show_progress=False))
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def splitting(*patterns):
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(each), "isolated") for each in patterns), SPELL_BYTES])


def sentencepiece(normalizer, pre_tokenizer):
    """As in SentencePiece, a space starts a token only in training. Some letters are not in the vocabulary."""
    tokenizer = trained(MARK_SPACES, split_for_training=pre_tokenizers.Metaspace(), byte_fallback=True)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer


@pytest.mark.parametrize(
    "name",
    [
        SMOLLM,  # splits digits first
        "EleutherAI/pythia-70m",  # NFC, and added tokens of spaces
        pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.long),  # Llama 3's pattern, inverted
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.long),  # a token that strips the space before it
    ],
)
def test_published_tokenizers(name):
    assert count_cuts(Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), random.Random(0), 100) > 300


@pytest.mark.parametrize("pattern", sorted(WORD_PATTERNS))
@pytest.mark.parametrize("before", [[], sorted(PATTERNS_WITHIN_WORDS)], ids=["alone", "after others"])
def test_each_known_pattern(pattern, before):
    """The vocabulary has merges across words, so that a word's end in the wrong place shows."""
    tokenizer = trained(None, splitting(*before, pattern), split_for_training=SPELL_BYTES, ignore_merges=True)
    assert count_cuts(tokenizer, random.Random(0)) > 100


@pytest.mark.parametrize("family", [LlamaTokenizer, GemmaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer])
def test_the_steps_that_transformers_gives_a_family(family):
    steps = family().backend_tokenizer
    build = sentencepiece if family in (LlamaTokenizer, GemmaTokenizer) else trained
    assert count_cuts(build(steps.normalizer, steps.pre_tokenizer), random.Random(0)) > 30


KINDS = {
    "a space before each text": lambda: trained(normalizers.NFKC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "lower case": lambda: trained(normalizers.Lowercase(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "Llama 2's file": lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "marks the first part": lambda: sentencepiece(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "marks every part": lambda: sentencepiece(normalizers.NFKC(), pre_tokenizers.Metaspace(split=False)),
    "splits at marks": lambda: trained(normalizers.NFKC(), pre_tokenizers.Metaspace()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_with_added_tokens_of_every_sort(kind):
    dice, plain, cuts = random.Random(0), KINDS[kind]().to_str(), 0
    for _ in range(40):
        tokenizer = Tokenizer.from_str(plain)
        for _ in range(3):
            flags = {name: dice.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}
            tokenizer.add_tokens([AddedToken("".join(dice.choices("<>abA ,\n▁", k=dice.randint(2, 3))), **flags)])
        cuts += count_cuts(tokenizer, dice, conversations=3)
    assert cuts > 100


NEVER_CUT = {
    "an unknown pattern": lambda: trained(None, splitting(r"\w+ \w+")),
    "an unknown normalizer": lambda: trained(normalizers.Strip(), pre_tokenizers.ByteLevel()),
    "bytes that are not split": lambda: trained(None, SPELL_BYTES),
    "merges across words": lambda: trained(normalizers.Sequence([normalizers.NFKC(), MARK_SPACES])),
    "a whole text can be a token": lambda: trained(split_for_training=pre_tokenizers.Metaspace(), ignore_merges=True),
    "dropout": lambda: trained(None, pre_tokenizers.ByteLevel(), dropout=0.1),
    "WordPiece": lambda: Tokenizer(models.WordPiece()),
}


@pytest.mark.parametrize("kind", NEVER_CUT)
def test_a_tokenizer_whose_words_may_depend_on_each_other_is_not_cut(kind):
    assert find_word_ends(NEVER_CUT[kind]()) == NO_WORD_ENDS


def test_the_letters_are_letters_and_no_known_normalizer_changes_them():
    letters = "".join(re.findall(f"[{LETTERS}]", "".join(map(chr, range(sys.maxunicode + 1)))))
    others = pre_tokenizers.Split(Regex(r"[\p{L}\p{N}]+"), "removed").pre_tokenize_str(letters)
    assert others == []
    for normalizer in (normalizers.NFC(), normalizers.NFKC(), normalizers.Lowercase()):
        assert normalizer.normalize_str(letters) == letters
