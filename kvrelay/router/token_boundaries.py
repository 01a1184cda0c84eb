"""Token boundaries: the places where a text can be cut into pieces that together have the token ids of the whole.

There are two kinds: before an added token, and at the end of a word. Both follow from the tokenizer's configuration,
and a tokenizer with a step that is not known here has no boundaries at words.
"""

import re
from collections.abc import Collection
from itertools import dropwhile
from typing import Any, NamedTuple

import msgspec
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE

from kvrelay.checkpoint.kimi_tokenizer import KIMI_WORD_PATTERN

_Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as in `tokenizer.json`

# A word ends between one of these letters and a separator. They are digits and the small letters of Latin, Greek,
# Cyrillic, Hebrew, Arabic, Devanagari, Thai, hiragana, Han and Hangul, which no known normalizer changes.
LETTERS = (
    "0-9a-z\u03b1-\u03c9\u0430-\u044f\u05d0-\u05ea\u0621-\u063a\u0915-\u0939\u0e01-\u0e2e"
    "\u3041-\u3096\u4e00-\u9fa5\uac00-\ud7a3"
)
SEPARATORS = ' \n,"\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC FULL STOP}'

_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NUMBERS = r"\p{N}", r"\p{N}{1,3}"

# These patterns match every separator, never take one in after a letter, and never look behind. So they split a text
# at the end of each word, and what they match on one side does not depend on the other.
WORD_PATTERNS = {
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",  # GPT-2
    *(  # Qwen; Llama 3 and GLM
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}" for number in _NUMBERS
    ),
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",  # Qwen3.5
    *(  # Mistral; gpt-oss and Llama 4
        rf"{_CASED[0]}{end}|{_CASED[1]}{end}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
        for end in ("", f"{_CONTRACTION}?")
        for number in _NUMBERS
    ),
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""  # DeepSeek
    rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    KIMI_WORD_PATTERN,
}
# These match no separator: numbers, and DeepSeek's runs of Han and kana.
PATTERNS_WITHIN_WORDS = {*_NUMBERS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"}

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "\N{LOWER ONE EIGHTH BLOCK}"}
_SPLIT_AFTER_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def boundary_tokens(added: Collection[AddedToken]) -> set[str]:
    """The added tokens at which the tokenizer is sure to begin a new part, whatever text comes before."""
    # An occurrence does not count where another token overlaps its start, or a token there looks at the text before it.
    rivals = {token.content[at:] for token in added for at in range(1, len(token.content))}
    rivals |= {token.content for token in added if token.lstrip or token.single_word}
    # A normalized token is looked for later, within each part. A space or a letter could affect the token before.
    names = {token.content for token in added if not token.normalized and re.match(r"(?s)[^\w\s].", token.content)}
    firsts = {name[0] for name in names}
    rivals = {rival for rival in rivals if rival[0] in firsts}
    starts = {rival[:at] for rival in rivals for at in range(1, len(rival))}
    return {name for name in names - starts if not any(name[:at] in rivals for at in range(1, len(name) + 1))}


class WordEnds(NamedTuple):
    """The ends of words at which a tokenizer is sure to begin a new token, whatever comes before and after.

    Many tokenizers put a space before a text, so the piece after such a cut must not be tokenized as a text's start.
    Its ids are those that it adds to `anchor`.
    """

    pattern: str  # matches the separator
    anchor: str  # a letter that can end a word


NO_WORD_ENDS = WordEnds("(?!)", "")


def find_word_ends(tokenizer: Tokenizer) -> WordEnds:
    normalizers = _steps(tokenizer.normalizer, "normalizers")
    if getattr(tokenizer.model, "dropout", None) or not all(map(_keeps_letters, normalizers)):
        return NO_WORD_ENDS
    letters, separators = _sides_of_a_cut(tokenizer)
    in_added = _letters_that_end_words_in_added_tokens(tokenizer)
    anchor = next((each for each in "aeiou" if re.match(f"[{letters}]", each) and each not in in_added), None)
    if not (separators and anchor):
        return NO_WORD_ENDS
    not_in_added = f"(?<![{in_added}].)" if in_added else ""
    return WordEnds(f"(?s:[{separators}](?<=[{letters}].){not_in_added})", anchor)


def _sides_of_a_cut(tokenizer: Tokenizer) -> tuple[str, str]:
    """The letters and the separators that never share a token, each as the inside of a character class."""
    steps = [*dropwhile(_splits_within_words, _steps(tokenizer.pre_tokenizer, "pretokenizers"))]
    keeps_spaces = _MARK_SPACES not in _steps(tokenizer.normalizer, "normalizers")
    if steps and keeps_spaces and _splits_words(steps[0]):  # later steps and the model see one word at a time
        return LETTERS, SEPARATORS
    if steps and steps[0]["type"] == "Metaspace" and steps[0]["split"]:
        return LETTERS, " "
    is_spelled_as_text = all(step["type"] == "Metaspace" or step == _SPLIT_AFTER_SPACES for step in steps)
    if is_spelled_as_text and _only_merges(tokenizer.model):
        return _never_merged(tokenizer)
    return LETTERS, ""


def _never_merged(tokenizer: Tokenizer) -> tuple[str, str]:
    """For SentencePiece's BPE, which sees the whole text: no merge can join two characters that no token has in a row.

    Both must be tokens themselves, as other characters become bytes or the unknown token.
    """
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    tokens = "\0".join(vocabulary)
    letters = "".join(re.findall(f"[{LETTERS}]", "".join(sorted(token for token in vocabulary if len(token) == 1))))
    after_letters = set(re.findall(f"(?s)[{LETTERS}](?=(.))", tokens))
    spellings = {separator: _spelled(tokenizer, "a" + separator)[-1] for separator in SEPARATORS}
    separators = "".join(each for each, name in spellings.items() if name in vocabulary and name not in after_letters)
    return (letters, separators) if letters else (LETTERS, "")


def _letters_that_end_words_in_added_tokens(tokenizer: Tokenizer) -> str:
    """A cut after one of these could split an added token, or fall where the text after one starts anew."""
    names = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    names += [_normalized(tokenizer, name) for name in names]
    separators = re.escape(SEPARATORS + _normalized(tokenizer, SEPARATORS))
    return "".join(sorted(set(re.findall(f"[{LETTERS}](?=[{separators}])", " ".join([*names, ""])))))


def _keeps_letters(normalizer: _Step) -> bool:
    """Whether the normalizer treats the two sides of a word's end independently, and leaves the letter as it is."""
    return normalizer["type"] in ("NFC", "NFKC", "Lowercase", "Prepend") or normalizer == _MARK_SPACES


def _splits_words(step: _Step) -> bool:
    if step["type"] == "ByteLevel":
        return bool(step["use_regex"])  # GPT-2's pattern
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return keeps_matches and _pattern(step) in WORD_PATTERNS


def _splits_within_words(step: _Step) -> bool:
    return step["type"] == "Digits" or (step.get("behavior") == "Isolated" and _pattern(step) in PATTERNS_WITHIN_WORDS)


def _only_merges(model: object) -> bool:
    """Whether the model is BPE that takes no notice of where a word starts or ends."""
    return isinstance(model, BPE) and not (
        model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix
    )


def _pattern(step: _Step) -> str:
    pattern: str = step.get("pattern", {}).get("Regex", "")
    return pattern.replace("\r", r"\r").replace("\n", r"\n")


def _steps(component: Any, field: str) -> list[_Step]:
    """The steps of a normalizer or a pre-tokenizer. `field` is where a sequence of them has its members."""
    if component is None:
        return []
    config = msgspec.json.decode(component.__getstate__())
    steps: list[_Step] = config.get(field, [config])
    return steps


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    return text if tokenizer.normalizer is None else tokenizer.normalizer.normalize_str(text)


def _spelled(tokenizer: Tokenizer, text: str) -> str:
    """The text as the tokenizer's model gets it."""
    text = _normalized(tokenizer, text)
    if tokenizer.pre_tokenizer is None:
        return text
    return "".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
