"""`kvrelay serve`, with command lines that were written for vLLM and SGLang."""

import re
import shlex

import pytest

from kvrelay.cli.peer_flags import PEER_FLAGS
from kvrelay.protocol.errors import StartupError
from tests.support.command_line import COMMANDS, parsed
from tests.support.paths import ROOT


def serve(line):
    return parsed("serve", *shlex.split(line))


def up(line):
    return parsed("up", *shlex.split(line if "--prefill " in line else f"{line} --prefill 0"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "-tp 4 -dp=2 -pp 3 --prefill 1",
            "--prefill-tp 4 --decode-tp 4 --prefill-pp 3 --decode-pp 3 --decode 2 --prefill 1",
        ),
        ("--tensor_parallel_size 2 --dtype half", "--prefill-tp 2 --decode-tp 2 --dtype float16"),
        ("--max-model-len 32K --max-num-batched-tokens 2.5k", "--max-model-len 32768 --step-tokens 2500"),
        ("--max-model-len -1 --load-format auto -q awq_marlin --trust-remote-code --enable-prefix-caching", ""),
        ("--gpu-memory-utilization 0.8 --block-size 32", "--memory-share 0.8 --page-size 32"),
        ("--kv-cache-dtype fp8_e4m3 --max-num-seqs 64", "--kv-dtype fp8 --max-sequences 64"),
        ("--enable-auto-tool-choice --tool-call-parser hermes", "--tool-call-parser hermes"),
        ("--generation-config vllm --enable-log-requests", "--sampling-defaults openai --log-requests"),
        ("--enable-lora", "--max-loras 8"),
        (
            """--max-loras 3 --enable-lora --lora-modules a=x '{"name": "b", "path": "y"}' --lora c=z""",
            "--max-loras 3 --lora a=x --lora b=y --lora c=z",
        ),
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 5}'""", "--draft-lookup --draft-tokens 5"),
        ("""--speculative-config '{"model": "org/small"}'""", "--draft-model org/small"),
        (
            "--speculative-algorithm STANDALONE --speculative-draft-model-path d --speculative-num-steps 3 "
            "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
            "--draft-model d --draft-tokens 3",
        ),
        (
            """--ssl-certfile c --ssl-keyfile k --api-key sk --allowed-origins '["https://a", "https://b"]'""",
            "--tls-cert c --tls-key k --api-key sk --allowed-origins https://a,https://b",
        ),
        (
            "--context-length 4096 --mem-fraction-static 0.7 --chunked-prefill-size 512 --enable-hierarchical-cache",
            "--max-model-len 4096 --memory-share 0.7 --step-tokens 512 --host-cache-ratio 2",
        ),
        ("--revision v2 --kv-checksum --port 30000", "--revision v2 --kv-checksum --port 30000"),
    ],
)
def test_their_flags_become_ours(theirs, ours):
    assert serve(f"org/m {theirs}") == serve(f"--model-path org/m {theirs}") == up(f"--model org/m {ours}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--port 1", "name the model"),
        ("m n", "--model is given twice"),
        ("m --tp 2 --decode-tp 4", "--decode-tp contradicts --tp"),
        ("m -tp 0", "-tp: --prefill-tp: .*1"),
        ("m -tp", "-tp takes one value"),
        ("m --port", "--port takes one value"),
        ("m --ep 2", "--ep: '2' is not supported; give --decode-dp"),
        ("m --scheduling-policy priority", "a higher value goes first, unlike in vLLM"),
        ("m --api-key a b", "--api-key: takes one value; for several keys, give --key-file"),
        ("""m -sc '{"method": "medusa"}'""", "'medusa' is not supported; .*--draft-model"),
        ("""m -sc '{"method": "ngram", "prompt_lookup_max": 4}'""", "leave out prompt_lookup_max"),
        ("m -sc [", "takes a JSON object"),
        ("m --enforce-eager --seed 0 --ubatch-size 2", "--enforce-eager: .* --seed: .* has no flag --ubatch-size"),
    ],
)
def test_what_cannot_be_done_is_refused_with_what_to_do(line, cause):
    with pytest.raises(StartupError, match=cause):
        serve(line)


def test_their_config_file_is_read_and_the_command_line_overrides_it(tmp_path):
    file = tmp_path / "vllm.yaml"
    text = (
        "model: a\ntensor-parallel-size: 2\nmax_loras: 2\nenforce-eager: false\nlora-modules:\n- {name: x, path: y}\n"
    )
    file.write_text(text)
    ours = "--model b --prefill-tp 2 --decode-tp 2 --max-loras 2 --lora x=y"
    assert serve(f"b --config {file} --enable-lora") == up(ours)
    file.write_text(text + "enable-prefix-caching: false\n")
    with pytest.raises(StartupError, match=r"vllm.yaml, line 7: --no-enable-prefix-caching: .*cache_salt"):
        serve(f"--config {file}")


def test_their_variables_for_the_key_and_the_hub_are_followed(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "sk")
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert serve("org/m") == up("--model modelscope:org/m --api-key sk")
    assert serve(f"{tmp_path} --api-key mine") == up(f"--model {tmp_path} --api-key mine")


def test_advice_names_only_flags_that_exist():
    known = {flag for command in COMMANDS.values() for flag in command.options} | PEER_FLAGS.keys() | {"--help"}
    source = (ROOT / "kvrelay/cli/peer_flags.py").read_text()
    assert set(re.findall(r"--[a-z][a-z0-9-]+", source)) <= known


def test_the_manual_has_every_flag():
    page = (ROOT / "docs/guides/migrating.md").read_text()
    assert PEER_FLAGS.keys() - set(re.findall(r"`(--?[a-z][a-z0-9-]*)", page)) == set()
