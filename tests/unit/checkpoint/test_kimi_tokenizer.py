"""A tiktoken vocabulary, converted as Kimi's is, against `tiktoken`."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

from kvrelay.checkpoint.kimi_tokenizer import KIMI_WORD_PATTERN, read_kimi_tokenizer
from kvrelay.node.grammar.worker import GrammarVocabulary
from kvrelay.protocol.errors import CheckpointError
from kvrelay.router.tokenizer import Tokenizer
from tests.support.config_fields import config_of, write_config

PIECES = [*"abAB'sé中文の 1\n\r\t.\x00\xad😀", "\N{COMBINING ACUTE ACCENT}", "'LL"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=60)) for seed in range(200)]
CONTROLS = {"[BOS]": 0, "[EOS]": 1, "<think>": 5}  # after the vocabulary, with a gap


@pytest.fixture(scope="module")
def ranks():
    """Trained on whole texts, so that many tokens span two words, and only the right split keeps them apart."""
    trained, tokens = Backend(BPE()), [bytes([byte]) for byte in range(256)]
    trained.train_from_iterator(
        (text.encode().decode("latin-1") for text in TEXTS), BpeTrainer(vocab_size=600, show_progress=False)
    )
    tokens += [token.encode("latin-1") for token in sorted(trained.get_vocab(), key=trained.token_to_id)]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


@pytest.fixture
def folder(ranks, tmp_path):
    lines = (b"%s %d\r\n" % (b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(ranks) + n: {"content": name, "special": name != "<think>"} for name, n in CONTROLS.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("[BOS]{{ messages[0].content }}<think>")
    write_config(config_of("deepseek_v3", {"model_type": "kimi_k2", "vocab_size": len(ranks) + 256}), tmp_path)
    return tmp_path


def test_the_router_and_the_grammar_worker_have_the_ids_of_tiktoken(ranks, folder):
    controls = {name: len(ranks) + n for name, n in CONTROLS.items()}
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_WORD_PATTERN, mergeable_ranks=ranks, special_tokens=controls)
    ours = Tokenizer(folder)
    for text in (f"[BOS]{each}<think>{each}" for each in TEXTS):
        assert ours.encode(text, limit=1000) == theirs.encode(text, allowed_special="all")
    assert ours.eos_ids == {controls["[EOS]"]}
    assert ours.ordinary_ids == {*ranks.values(), controls["<think>"]}
    assert ours._pretrained.chat_template.startswith("[BOS]")
    assert GrammarVocabulary(folder, len(ranks) + 256).tokens[256 : len(ranks)] == list(ranks)[256:]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tiktoken.model", "YQ== 0 1", "cannot read"),
        ("tiktoken.model", "YQ== 0", "at least 256 tokens"),
        ("tokenizer_config.json", "{}", "tokenizer_class"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(file, text, cause, folder):
    (folder / file).write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        read_kimi_tokenizer(folder)
