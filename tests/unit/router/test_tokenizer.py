import json
import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer

from chaos.live.models import TINY
from kvrelay.checkpoint.files import find_model
from kvrelay.router.openai.completions import echo_prompt
from kvrelay.router.token_cache import PIECE_CHARACTERS
from kvrelay.router.tokenizer import NO_LIMIT, Tokenizer
from tests.support.models import SMOLLM


@pytest.fixture(scope="module")
def smollm():
    return Tokenizer(find_model(SMOLLM, weights=False))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As in Llama 2: a start token and a space go before a text, and rare characters are spelled in bytes."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "<s>"]
    backend = Backend(models.BPE({token: n for n, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 260)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "llama", "transformers_version": "5.17.0"}))
    return Tokenizer(folder)


def test_the_bytes_of_a_texts_tokens_add_up_to_it(smollm, sentencepiece):
    draw = random.Random(0)
    for _ in range(100):
        text = "".join(draw.choices(["a", " a", " ", "\n", "\xad", "\xa0", "é", "語", "🙂", "\ufffd", "Ġ"], k=20))
        assert (
            b"".join(map(smollm.token_bytes, smollm.encode(f"{text}<|im_end|>", 999))) == f"{text}<|im_end|>".encode()
        )
        assert b"".join(map(sentencepiece.token_bytes, sentencepiece.encode(text, 999))) == f"<s> {text}".encode()
    assert (sentencepiece.token_text(0xF0), sentencepiece.token_text(259), smollm.token_text(10**6)) == ("�", " a", "")


def test_an_echo_is_the_prompt_as_it_came_and_each_token_has_its_place(smollm, sentencepiece):
    assert echo_prompt(sentencepiece.encode("a aéb", 99), "a aéb", sentencepiece, True) == ("a aéb", [0, 0, 1, 3, 3, 4])
    ids = smollm.encode(text := "Hello<|im_end|> world", 99)
    assert echo_prompt(ids, text, smollm, True) == echo_prompt(ids, None, smollm, False) == (text, [0, 5, 15])
    assert echo_prompt(ids, None, smollm, True) == ("Hello world", [0, 5, 5])


@pytest.mark.parametrize("spaces", [True, False])
def test_transformers_too_puts_no_spaces_between_special_tokens(smollm, spaces):
    ids, detokenizer = smollm.encode("<|im_start|><|im_end|>a<|im_end|>", 99), smollm.detokenizer([], False)
    expected = AutoTokenizer.from_pretrained(smollm.folder).decode(ids, spaces_between_special_tokens=spaces)
    assert "".join(map(detokenizer.push, ids)) == expected


@pytest.mark.parametrize("kind", ["smollm", "sentencepiece"])
def test_a_growing_text_is_tokenized_only_at_its_end_unless_its_salt_is_new(kind, request, monkeypatch):
    tokenizer, draw, text, lengths = request.getfixturevalue(kind), random.Random(0), "", []
    theirs, encode_batch = AutoTokenizer.from_pretrained(tokenizer.folder), tokenizer._text_cache._encode_batch
    monkeypatch.setattr(
        tokenizer._text_cache, "_encode_batch", lambda texts: lengths.extend(map(len, texts)) or encode_batch(texts)
    )

    def tokenized_characters(salt):
        lengths.clear()
        assert tokenizer.encode(text, NO_LIMIT, salt=salt) == theirs.encode(text)
        return sum(lengths)

    for _ in range(8):
        text += "".join(draw.choices(["a", "b", " a", " ", "\n", "é"], k=3000))
        assert 3000 < tokenized_characters("one") < 3000 * 1.3 + PIECE_CHARACTERS
    assert tokenized_characters("another") >= len(text)
