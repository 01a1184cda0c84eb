"""The incremental detokenizer, with each kind of decoder."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from kvrelay.bench.shapes import write_tokenizer
from kvrelay.router.tokenizer import IncrementalDetokenizer, build_token_texts


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(400, folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    """As in Llama 2 and Mistral: the text's first space is dropped, and rare characters are spelled in bytes."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁Hello", "▁world", "a"]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


@pytest.fixture(scope="module")
def metaspace(sentencepiece):
    tokenizer = Tokenizer(sentencepiece.model)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def deltas(tokenizer, ids, context=(), decode=None, table=True):
    known = range(tokenizer.get_vocab_size())
    table = build_token_texts(tokenizer, known) if table else {}
    detokenizer = IncrementalDetokenizer(decode or tokenizer.decode, table, known, list(context))
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_a_character_is_held_until_it_is_whole(byte_level):
    assert deltas(byte_level, byte_level.encode("é🙂").ids) == ["", "é", "", "", "", "🙂", ""]


@pytest.mark.parametrize("seed", range(100))
def test_the_deltas_of_any_tokens_add_up_to_their_text(byte_level, seed):
    draw = random.Random(seed)
    broken_bytes = byte_level.encode("🙂語").ids
    ids = draw.choices(range(420), k=30) + draw.choices(broken_bytes, k=100) + draw.choices(range(420), k=seed % 3)
    assert "".join(deltas(byte_level, ids)) == byte_level.decode(ids)


def test_the_work_per_token_is_bounded_even_for_endless_broken_bytes(byte_level):
    lengths, ids = [], byte_level.encode("🙂").ids[:1] * 500 + byte_level.encode("🙂").ids + [999] * 500
    text = deltas(byte_level, ids, decode=lambda window: (lengths.append(len(window)), byte_level.decode(window))[1])
    assert "".join(text) == "�" * 500 + "🙂"
    assert max(lengths) < 40


def test_spaces_and_bytes_come_out_right_with_sentencepiece(sentencepiece):
    space, hello, world, smiles = 256, 257, 258, list("🙂🙂".encode())
    assert (
        "".join(deltas(sentencepiece, [hello, 999, world, space, space, *smiles, world])) == "Hello world  🙂🙂 world"
    )
    assert "".join(deltas(sentencepiece, [world], context=[hello])) == " world"
    assert "".join(deltas(sentencepiece, [*smiles, world], context=smiles)) == "🙂🙂 world"


@pytest.mark.parametrize("ending", ["\N{REPLACEMENT CHARACTER}".encode(), b"\xf0\x9f"])
def test_the_first_space_is_kept_after_a_prompt_that_ends_in_a_broken_character(sentencepiece, ending):
    hello, world = 257, 258
    assert "".join(deltas(sentencepiece, [world], context=[hello, *ending])) == " world"


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "metaspace"])
def test_the_table_of_token_texts_spares_the_decoder_and_changes_nothing(request, kind):
    tokenizer, draw, windows = request.getfixturevalue(kind), random.Random(0), []
    size = tokenizer.get_vocab_size()
    for _ in range(100):
        context, ids = (
            draw.choices([*range(size + 2), *list(range(256, 260)) * 60], k=k) for k in (draw.randrange(3), 40)
        )
        assert deltas(tokenizer, ids, context) == deltas(tokenizer, ids, context, table=False)
    deltas(tokenizer, [257] * 100, decode=lambda window: (windows.append(window), tokenizer.decode(window))[1])
    assert len(windows) < 5


def test_a_decoder_that_looks_at_neighbours_gets_no_table():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b</w>": 1}, []))
    tokenizer.decoder = decoders.BPEDecoder()
    assert build_token_texts(tokenizer, [0, 1]) == {}
    assert "".join(deltas(tokenizer, [0, 1, 0])) == "ab a"
