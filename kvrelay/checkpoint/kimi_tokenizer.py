"""Kimi's tokenizer, which is published as a tiktoken vocabulary with code of its own, and no `tokenizer.json`.

`transformers` can convert such a file, but with another pattern for words, and other ids for the control tokens.
"""

from base64 import b64decode
from pathlib import Path

from msgspec import Struct
from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from kvrelay.checkpoint.files import TIKTOKEN_FILE, read_json
from kvrelay.protocol.errors import CheckpointError

_CLASS = "TikTokenTokenizer"
_CONTROL_TOKENS = 256  # ids after the vocabulary, of which `tokenizer_config.json` names some

# Text is split into words as for OpenAI's o200k, except that Han characters make words of their own.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
KIMI_WORD_PATTERN = "|".join(_WORDS)
# Byte-level BPE spells a byte as its Latin-1 character if that is visible, and else as one from U+0100 on.
_INVISIBLE = {byte: 256 + index for index, byte in enumerate([*range(33), *range(127, 161), 173])}


class _ControlToken(Struct):
    content: str
    special: bool = True


class _Config(Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[str, _ControlToken] = {}


def read_kimi_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has a `tokenizer.json`, or no tiktoken file."""
    if (folder / "tokenizer.json").exists() or not (folder / TIKTOKEN_FILE).exists():
        return None
    config = read_json(folder / "tokenizer_config.json", _Config)
    if config.tokenizer_class != _CLASS:
        raise CheckpointError(f"{TIKTOKEN_FILE} is read only for the `tokenizer_class` {_CLASS}; add a tokenizer.json")
    ranks = _read_ranks(folder / TIKTOKEN_FILE)
    tokenizer = Tokenizer(BPE(ranks, _merges(ranks), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(KIMI_WORD_PATTERN), "isolated")
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([words, spelling]), decoders.ByteLevel()
    ids = range(len(ranks), len(ranks) + _CONTROL_TOKENS)
    controls = (config.added_tokens_decoder.get(str(each), _ControlToken(f"<|reserved_token_{each}|>")) for each in ids)
    tokenizer.add_tokens([AddedToken(each.content, special=each.special, normalized=False) for each in controls])
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    """Each line has a token in base64, and its rank, which is also its id."""
    try:
        lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line]
        ranks = {b64decode(token).decode("latin-1").translate(_INVISIBLE): int(rank) for token, rank in lines}
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
        raise CheckpointError(f"{path} must have at least 256 tokens, with the ranks 0, 1, 2 and so on")
    return ranks


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """In tiktoken, any two neighbours merge if they make a token, and the token of the lowest rank goes first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
