"""The flags of `vllm serve` (0.26) and `sglang.launch_server` (1.0), and what `kvrelay serve` does with each."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Flags = Mapping[str, str | list[str]]  # kvrelay's own, with their values as text
Convert = Callable[[Any], Flags]  # raises a `ValueError` that says what to do


@dataclass(frozen=True, slots=True)
class PeerFlag:
    """How another server's flag becomes kvrelay's."""

    convert: Convert  # of its value, its list of values, or None
    takes: Literal["nothing", "one", "several"] = "one"
    defaults: Flags = field(default_factory=dict)  # for flags that are not given as well
    note: str = ""  # logged, for a flag that changes nothing


def _renamed(*flags: str, parse: Callable[[str], str] = str) -> PeerFlag:
    return PeerFlag(lambda value: dict.fromkeys(flags, parse(value)))


def _choice(choices: Mapping[str, Flags], advice: str) -> PeerFlag:
    def convert(value: str) -> Flags:
        if value.lower() not in choices:
            raise ValueError(f"{value!r} is not supported; {advice}")
        return choices[value.lower()]

    return PeerFlag(convert)


def _spellings(flag: str, advice: str, **spellings: str) -> PeerFlag:
    """Each keyword is a value of ours, with the spellings that mean it."""
    return _choice({each: {flag: ours} for ours, text in spellings.items() for each in (ours, *text.split())}, advice)


def _only(values: str, advice: str) -> PeerFlag:
    """A flag for a feature that kvrelay lacks. The values that turn the feature off are accepted."""
    return _choice({value: {} for value in values.split()}, advice)


def _switch(flags: Flags) -> PeerFlag:
    return PeerFlag(lambda _: flags, "nothing")


def _implies(defaults: Flags) -> PeerFlag:
    return PeerFlag(lambda _: {}, "nothing", defaults)


def _no_effect(note: str) -> PeerFlag:
    return PeerFlag(lambda _: {}, "nothing", note=note)


def _refused(advice: str) -> PeerFlag:
    def convert(_: object) -> Flags:
        raise ValueError(f"not supported; {advice}")

    return PeerFlag(convert, "several")


def _single(flag: str, advice: str) -> PeerFlag:
    def convert(values: list[str]) -> Flags:
        if len(values) != 1:
            raise ValueError(f"takes one value; {advice}")
        return {flag: values[0]}

    return PeerFlag(convert, "several")


def _count(text: str) -> str:
    """A number that may have a suffix: 8k is 8,000, and 8K is 8,192."""
    if not (parts := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text)):
        return text
    return str(round(float(parts[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[parts[2]]))


def _json(text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"takes a JSON {'object' if kind is dict else 'list'}")
    return value


def _context_length(value: str) -> Flags:
    return {} if value in ("-1", "auto") else {"--max-model-len": _count(value)}


def _chunk_size(value: str) -> Flags:
    if value == "-1":
        raise ValueError("prefill is always chunked; give a size as large as the longest prompt")
    return {"--step-tokens": _count(value)}


def _origins(values: list[str]) -> Flags:
    origins = [each for value in values for each in (_json(value, list) if value.startswith("[") else [value])]
    return {"--allowed-origins": ",".join(map(str, origins))}


def _adapters(values: list[str]) -> Flags:
    """Each is NAME=PATH, a JSON object with both, or SGLang's bare path, which is also the name."""

    def adapter(value: str) -> str:
        if not value.startswith("{"):
            return value if "=" in value else f"{value}={value}"
        match _json(value, dict):
            case {"name": name, "path": path} | {"lora_name": name, "lora_path": path}:
                return f"{name}={path}"
        raise ValueError("takes NAME=PATH")

    return {"--lora": list(map(adapter, values))}


_DRAFTS = "kvrelay drafts with a model or a head (--draft-model), with MTP (--draft-mtp on), or by --draft-lookup"
_SPECULATIVE_METHODS: Mapping[str, Flags] = {
    **{method: {"--draft-lookup": "true"} for method in ("ngram", "suffix")},
    **{method: {"--draft-mtp": "on"} for method in ("mtp", "deepseek_mtp", "qwen3_next_mtp", "nextn")},
    **{method: {} for method in ("draft_model", "standalone", "eagle3", "dflash", "dspark")},
}
_SPECULATIVE_METHOD = _choice(_SPECULATIVE_METHODS, _DRAFTS)


def _speculative_config(value: str) -> Flags:
    config = {name: str(each) for name, each in _json(value, dict).items() if each is not None}
    if config.get("model") == "ngram":
        config["method"] = config.pop("model")
    flags = dict(_SPECULATIVE_METHOD.convert(config.pop("method", "draft_model")))
    for name, flag in (("model", "--draft-model"), ("num_speculative_tokens", "--draft-tokens")):
        if name in config:
            flags[flag] = config.pop(name)
    if config:
        raise ValueError(f"takes only method, model and num_speculative_tokens; leave out {', '.join(config)}")
    if flags.keys().isdisjoint(("--draft-model", "--draft-mtp", "--draft-lookup")):
        raise ValueError("needs a model, or the method ngram, suffix or mtp")
    return flags


def _without_root(text: str) -> str:
    """SGLang counts the last sampled token among the draft tokens."""
    return str(int(text) - 1) if text.isdecimal() else text


_PRIORITY = "kvrelay always schedules by `priority`, and a higher value goes first"
_PER_REQUEST = "set it in each request"
_EDIT_FOLDER = "edit a copy of the model's folder"
_KERNELS = "leave it out, as kvrelay picks its own kernels"
_DATA_PARALLEL = "give --decode-dp N, for N data-parallel replicas that divide the experts among them"
_QUANTIZED_CHECKPOINTS = (
    "awq awq_marlin gptq gptq_marlin compressed-tensors modelopt modelopt_fp4 modelopt_fp8 mxfp4 moe_wna16"
)

_TABLE: dict[str, PeerFlag] = {
    # The model
    "--model-path": _renamed("--model"),
    "--served-model-name": _single("--served-model-name", "a model has one name"),
    "--max-model-len --context-length": PeerFlag(_context_length),
    "--dtype": _spellings(
        "--dtype", "give float16, bfloat16 or float32", auto="", float16="half", bfloat16="", float32="float"
    ),
    "--quantization -q": _spellings(
        "--quantization", "give fp8, or a quantized checkpoint", auto=_QUANTIZED_CHECKPOINTS, fp8="", none=""
    ),
    "--kv-cache-dtype": _spellings("--kv-dtype", "give fp8, or auto for that of --dtype", auto="", fp8="fp8_e4m3"),
    "--load-format": _spellings("--load-format", "give safetensors or dummy", safetensors="auto", dummy=""),
    "--generation-config": _spellings("--sampling-defaults", _EDIT_FOLDER, model="auto", openai="vllm"),
    "--trust-remote-code": _no_effect("kvrelay never runs a model's own code"),
    "--is-embedding": _no_effect("every model serves /v1/embeddings"),
    "--runner --convert --task": _only("auto generate pooling embed", "`architectures` in config.json decides"),
    "--model-impl --tokenizer-mode --config-format": _only("auto", "leave it out"),
    "--tokenizer --tokenizer-path --tokenizer-revision": _refused("put the tokenizer's files in the model's folder"),
    "--hf-overrides --json-model-override-args --rope-scaling": _refused(f"{_EDIT_FOLDER}: its config.json"),
    "--override-generation-config --preferred-sampling-params": _refused(f"{_EDIT_FOLDER}: its generation_config.json"),
    "--download-dir": _refused("set the variable HF_HUB_CACHE, or MODELSCOPE_CACHE"),
    "--hf-token": _refused("set the variable HF_TOKEN"),
    "--seed --random-seed": _refused(f"for a `seed`, {_PER_REQUEST}"),
    # Parallelism
    "--tensor-parallel-size -tp --tp-size --tp": _renamed("--prefill-tp", "--decode-tp"),
    "--data-parallel-size -dp --dp-size --dp": _renamed("--decode"),
    "--pipeline-parallel-size -pp --pp-size": _renamed("--prefill-pp", "--decode-pp"),
    "--expert-parallel-size --ep-size --ep": _only("1", _DATA_PARALLEL),
    "--decode-context-parallel-size -dcp --dcp-size": _only(
        "1", "to divide the KV cache among ranks, give --decode-dp N"
    ),
    "--enable-expert-parallel -ep --enable-dp-attention": _refused(_DATA_PARALLEL),
    "--distributed-executor-backend": _only("mp uni", "for several hosts, use `kvrelay decode --nnodes`"),
    "--nnodes --node-rank --dist-init-addr --master-addr --master-port --headless": _refused(
        "for a node on several hosts, use `kvrelay decode --nnodes`"
    ),
    "--base-gpu-id --device-ids": _refused("name the GPUs, as in --device cuda:2,cuda:3"),
    "--api-server-count -asc --tokenizer-worker-num": _renamed("--workers"),
    "--kv-transfer-config --disaggregation-mode --disaggregation-bootstrap-port": _refused(
        "give --prefill N, or run `kvrelay prefill` and `kvrelay decode`"
    ),
    "--disaggregation-transfer-backend": _renamed("--transfer"),
    "--disaggregation-ib-device": _renamed("--ib-device"),
    "--num-reserved-decode-tokens": _renamed("--reserved-decode-tokens"),
    # Memory and scheduling
    "--gpu-memory-utilization --mem-fraction-static": _renamed("--memory-share"),
    "--max-total-tokens": _renamed("--kv-tokens", parse=_count),
    "--kv-cache-memory-bytes --num-gpu-blocks-override": _refused("give the pool's size in tokens, with --kv-tokens"),
    "--block-size": _renamed("--page-size"),
    "--max-num-seqs --max-running-requests": _renamed("--max-sequences"),
    "--max-queued-requests": _renamed("--max-queued"),
    "--max-num-batched-tokens --chunked-prefill-size": PeerFlag(_chunk_size),
    "--max-prefill-tokens": _refused("give --step-tokens"),
    "--enable-chunked-prefill --enable-mixed-chunk": _no_effect("chunks of prompts always share steps with decoding"),
    "--no-enable-chunked-prefill": _refused("give --step-tokens as large as the longest prompt"),
    "--enable-prefix-caching": _no_effect("the prefix cache is always on"),
    "--no-enable-prefix-caching --disable-radix-cache": _refused("a request with its own `cache_salt` shares nothing"),
    "--async-scheduling": _no_effect("scheduling always overlaps with execution"),
    "--scheduling-policy --schedule-policy": _only("fcfs", f"leave it out: {_PRIORITY}, unlike in vLLM"),
    "--enable-priority-scheduling": _no_effect(_PRIORITY),
    "--schedule-low-priority-values-first": _refused(f"{_PRIORITY}, so negate your values"),
    "--enable-hierarchical-cache --enable-hicache": _implies({"--host-cache-ratio": "2"}),
    "--hicache-ratio": _renamed("--host-cache-ratio"),
    "--hicache-write-policy": _spellings(
        "--cache-write-policy", "see --help", write_through="", write_back="", selective="write_through_selective"
    ),
    "--kv-offloading-size --hicache-size --swap-space": _refused("give --host-cache-tokens or --host-cache-ratio"),
    "--hicache-storage-backend --enable-lmcache": _refused("give --disk-cache or --mooncake-store"),
    "--cpu-offload-gb": _only("0", "weights must fit on the GPUs, so use more of them or a quantized checkpoint"),
    "--enable-sleep-mode --enable-memory-saver": _no_effect("/release_memory_occupation always works"),
    "--watchdog-timeout": _renamed("--watchdog-seconds"),
    "--shutdown-timeout": _renamed("--drain-seconds"),
    "--enforce-eager --disable-cuda-graph": _refused("leave it out, as CUDA graphs are always used where they can be"),
    "--attention-backend --moe-backend --sampling-backend --compilation-config -cc": _refused(_KERNELS),
    "--enable-torch-compile --disable-custom-all-reduce": _refused(_KERNELS),
    "--grammar-backend --guided-decoding-backend": _only("auto guidance llguidance", "kvrelay uses llguidance"),
    # Speculative decoding and LoRA
    "--speculative-config -sc": PeerFlag(_speculative_config),
    "--speculative-algorithm --spec-method": _SPECULATIVE_METHOD,
    "--speculative-draft-model-path --speculative-draft-model --spec-model": _renamed("--draft-model"),
    "--speculative-num-steps --spec-tokens": _renamed("--draft-tokens"),
    "--speculative-num-draft-tokens": _renamed("--draft-tokens", parse=_without_root),
    "--speculative-eagle-topk": _only("1", "a draft is a chain, and not a tree"),
    "--enable-lora": _implies({"--max-loras": "8"}),
    "--lora-modules --lora-paths": PeerFlag(_adapters, "several"),
    "--max-loras-per-batch --max-device-loras": _renamed("--max-loras"),
    "--max-cpu-loras --max-host-loras": _refused("every adapter stays on the GPU, so give --max-loras"),
    "--lora-target-modules": _refused("leave it out, as there is room for every projection of attention and the MLP"),
    # The API
    "--api-key": _single("--api-key", "for several keys, give --key-file"),
    "--admin-api-key": _renamed("--admin-key"),
    "--ssl-certfile": _renamed("--tls-cert"),
    "--ssl-keyfile": _renamed("--tls-key"),
    "--enable-ssl-refresh": _no_effect("a renewed certificate is always loaded"),
    "--ssl-ca-certs --ssl-cert-reqs": _refused("to check clients' certificates, put a proxy in front"),
    "--allowed-origins": PeerFlag(_origins, "several"),
    "--allowed-methods --allowed-headers --allow-credentials": _refused(
        "--allowed-origins allows every method and header, and no cookies"
    ),
    "--root-path --fastapi-root-path": _refused("leave it out, and let the proxy remove its prefix"),
    "--uds --grpc --grpc-mode --middleware": _refused("kvrelay serves HTTP on --host and --port; put a proxy in front"),
    "--enable-auto-tool-choice": _no_effect("tool calls are always parsed"),
    "--chat-template-content-format": _only("auto", "leave it out, as the template decides"),
    "--default-chat-template-kwargs": _refused(f"for `chat_template_kwargs`, {_PER_REQUEST}"),
    "--enable-prompt-tokens-details --enable-cache-report": _no_effect("cached tokens are always reported"),
    "--enable-request-id-headers": _no_effect("a reply always has `X-Request-Id`"),
    "--enable-multimodal": _no_effect("a model's config decides whether it takes media"),
    "--allowed-media-domains": PeerFlag(lambda hosts: {"--media-hosts": ",".join(hosts)}, "several"),
    "--allowed-local-media-path --allowed-local-media-paths": _refused("send files as data URLs"),
    "--limit-mm-per-prompt --limit-mm-data-per-request": _refused("leave it out, as the limits on media are fixed"),
    # Monitoring
    "--enable-metrics": _no_effect("/metrics is always served"),
    "--enable-log-requests": _switch({"--log-requests": "true"}),
    "--disable-log-requests --no-enable-log-requests": _no_effect("requests are logged only with --log-requests"),
    "--disable-log-stats --disable-uvicorn-access-log": _no_effect("kvrelay has no such log"),
    "--log-level --uvicorn-log-level": _only("info", "set `log_level` with /configure_logging"),
    "--otlp-traces-endpoint --enable-trace": _refused("give --otlp-endpoint, with the collector's HTTP port"),
}
PEER_FLAGS = {name: flag for names, flag in _TABLE.items() for name in names.split()}
