"""Settings of routers, nodes and clusters. Each field is a flag and a `KVRELAY_*` environment variable."""

import pkgutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from kvrelay.protocol.desired_state import MAX_ADAPTERS
from kvrelay.protocol.directory import MAX_STAGES
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.reply_formats import ReasoningParserName, ToolCallParserName
from kvrelay.protocol.stored_responses import MAX_STORE_SECONDS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 8000
DEFAULT_BOOTSTRAP_PORT = 8998
DEFAULT_INDEX_PAGES = 1_000_000
DEFAULT_SPREAD_STEPS = 16
DEFAULT_TARGET_ITL = 20.0  # ms
GIB = 2**30
MEMORY_SHARE = 0.94  # of what is free at the start

EXPERT_PARALLEL_SETTINGS = "spare_experts", "rebalance_steps", "two_batch_tokens", "expert_dispatcher"

LogFormat = Literal["text", "json"]
if TYPE_CHECKING:
    PairingPolicy = str
    ReasoningParserChoice = str
    ToolCallParserChoice = str
else:  # the modules of router/policies/, which are listed but not imported: that would slow every command's start
    _POLICIES = pkgutil.iter_modules([str(Path(__file__).parent / "router" / "policies")])
    PairingPolicy = Literal[tuple(module.name for module in _POLICIES)]
    ReasoningParserChoice = Literal["auto", "none", ReasoningParserName]
    ToolCallParserChoice = Literal["auto", "none", ToolCallParserName]


def flag_name(name: str) -> str:
    """The command-line flag for a setting: `kv_tokens` is `--kv-tokens`."""
    return f"--{name.replace('_', '-')}"


def flag(default: Any, text: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": text, **options})


@dataclass(frozen=True)
class TrustSettings:
    """How the processes of one cluster authenticate each other."""

    cluster_secret: str | None = flag(
        None, "Authenticates and encrypts messages within the cluster. Others can read a flag: prefer the variable."
    )
    insecure: bool = flag(False, "Allow an address other than loopback without --cluster-secret.")
    allow_bearer_token: bool = flag(
        False, "Only during an upgrade: use the last release's bearer token with its components. It can be overheard."
    )
    tls_ca: str | None = flag(
        None, "A PEM file of the authorities that vouch for an https:// bootstrap server. Default: the system's."
    )


@dataclass(frozen=True)
class TlsSettings:
    """A server's certificate."""

    tls_cert: str | None = flag(None, "Serve HTTPS with the certificate chain in this PEM file. Renewals are followed.")
    tls_key: str | None = flag(None, "A PEM file with the certificate's key. Default: it is in --tls-cert.")

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise StartupError("--tls-key needs --tls-cert")


@dataclass(frozen=True)
class TimingSettings:
    """How long routers and nodes wait."""

    silence_seconds: float = flag(SILENCE_SECONDS, "A node that does not answer is given up within this time.", min=2)
    drain_seconds: float = flag(30.0, "Requests in flight get this long to finish at a graceful shutdown.", min=0)


@dataclass(frozen=True)
class NodeSettings:
    """How a node serves its model."""

    model: str = flag(DEFAULT_MODEL, "A folder, a name on the Hugging Face hub, or modelscope:NAME.")
    load_format: Literal["safetensors", "dummy"] = flag("safetensors", "dummy makes seeded random weights.")
    language_model_only: bool = flag(False, "Leave a model's vision tower unloaded, and refuse requests with images.")
    device: str = flag("auto", "auto, cpu, cuda, or GPUs to assign to the ranks round-robin: cuda:0,cuda:1.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU."
    )
    quantization: Literal["auto", "fp8", "none"] = flag(
        "auto",
        "auto computes with a checkpoint's weights as they are saved. fp8 quantizes 16-bit weights and activations "
        "to 8 bits (W8A8). none dequantizes a quantized checkpoint.",
    )
    kv_dtype: Literal["auto", "fp8"] = flag(
        "auto", "The KV cache's type. auto is --dtype. fp8 halves pool and transfers."
    )
    draft_model: str | None = flag(
        None, "Speculative decoding with this draft model, or this EAGLE-3, DFlash or DSpark head."
    )
    draft_mtp: Literal["auto", "on", "none"] = flag(
        "auto", "Speculative decoding with the model's multi-token prediction (MTP) layer. auto: on a GPU."
    )
    draft_quantization: Literal["auto", "fp8", "none"] = flag(
        "auto",
        "fp8 quantizes a draft's 16-bit weights and a head's LM head, which changes no answer. none keeps the draft in "
        "--dtype. auto is fp8 for a large head on Hopper, and else follows the target model.",
    )
    draft_lookup: bool = flag(False, "Speculative decoding by suffix lookup in this and earlier requests.")
    draft_tokens: int = flag(4, "The most draft tokens per sequence and step.", min=1, max=16)
    draft_fixed: bool = flag(False, "Always draft --draft-tokens, whatever the load and the acceptance are.")
    draft_acceptance: float | None = flag(
        None, "For benchmarks with dummy weights: impose this mean of tokens for a step of --draft-tokens.", min=1
    )
    draft_batch: int = flag(32, "Speculative decoding is off for batches larger than this.", min=1, max=256)
    lora: list[str] | None = flag(None, "NAME=PATH of a PEFT LoRA adapter: a folder, or a name on the hub. Repeatable.")
    max_loras: int | None = flag(
        None, "Memory for this many LoRA adapters. Default: none, or with --lora at least 8.", min=1, max=MAX_ADAPTERS
    )
    max_lora_rank: int | None = flag(None, "The highest rank of a LoRA adapter. Default: 64.", min=1, max=512)
    lora_root: str | None = flag(
        None, "/load_lora_adapter reads only folders within this. Default: any for a router on loopback, else none."
    )
    weights_root: str | None = flag(
        None,
        "Weights are updated from, and saved to, only this folder. Default: any for a router on loopback, else none.",
    )
    profile_root: str | None = flag(
        None, "Profiles go within this folder. Default: a temporary one, or any for a router on loopback."
    )
    transfer: str = flag("local", "The KV transfer backend: local (on one host), mooncake, nixl, or a plug-in.")
    transfer_protocol: Literal["rdma", "tcp", "ipc"] | None = flag(
        None, "For mooncake and nixl. Default: rdma with --ib-device, else tcp. ipc is nixl's, on one host."
    )
    ib_device: str | None = flag(None, "RDMA NICs: mlx5_0,mlx5_1 for all GPUs, or 0=mlx5_0,1=mlx5_1 for each.")
    kv_checksum: bool = flag(False, "Verify transferred pages before they are decoded.")
    no_kv_fetch: bool = flag(False, "Prefill nodes compute again what only a decode node has cached.")
    tp_backend: Literal["auto", "nccl", "gloo"] = flag("auto", "auto is nccl on GPUs. gloo lets ranks share a GPU.")
    spare_experts: int = flag(0, "With --dp: slots in each MoE layer for further copies of its hottest experts.", min=0)
    rebalance_steps: int | None = flag(
        None,
        "With --dp: steps between rebalances of the experts. 0 is never. Default: 1000 with --spare-experts, else 0.",
        min=0,
    )
    two_batch_tokens: int = flag(
        1024, "With --dp: from this size on, a step's halves take turns to travel and to compute. 0 is never.", min=0
    )
    expert_dispatcher: str = flag("torch", "With --dp: what sends tokens to their experts: torch, or a plug-in.")
    kv_tokens: int | None = flag(None, "KV cache tokens per node. Default: what fits a GPU, 8192 on a CPU.", min=2)
    tail_pages: int | None = flag(
        None, "Pages in each state pool, for sliding windows or SSM states. Default: a share of the memory.", min=1
    )
    host_cache_tokens: int | None = flag(
        None,
        "Tokens of KV that each node offloads to host memory, or 0. Default: on a GPU, up to half of --host-memory.",
        min=0,
    )
    host_cache_ratio: float | None = flag(None, "The host cache's size, as a multiple of the KV pool.", min=0)
    cache_write_policy: Literal["write_through", "selective", "write_back"] | None = flag(
        None,
        "Which pages go to the lower tiers: all, those that are used again, or those near eviction. "
        "Default: write_back for the default host cache, else write_through.",
    )
    disk_cache: str | None = flag(None, "A folder for a KV cache tier below host memory. Nodes may share it.")
    disk_cache_gib: float = flag(32.0, "The disk cache's size limit.", min=0)
    mooncake_store: str | None = flag(None, "HOST:PORT of a Mooncake Store's master, to use in place of a folder.")
    mooncake_store_gib: float = flag(4.0, "Host memory that each rank gives to that store.", min=0)
    kv_events_config: str | None = flag(
        None, 'Also publish KV events for others, as in {"publisher": "zmq", "endpoint": "tcp://*:5557"}.'
    )
    memory: float | None = flag(
        None, "GiB that each rank may use on its device. Default: 94% of what is free, shared out.", min=0
    )
    host_memory: float | None = flag(
        None, "GiB that each rank's host cache and share of a store may take. Default: what is free, shared out.", min=0
    )
    page_size: int = flag(16, "Tokens per KV page.", min=1, max=1024)
    max_model_len: int | None = flag(None, "The most tokens in a sequence. Default: the model's.", min=2)
    max_sequences: int = flag(256, "The most sequences that hold pages on one node.", min=1, max=4096)
    max_queued: int = flag(2048, "How many more may wait on a decode node. Beyond that, the answer is 429.", min=0)
    step_tokens: int | None = flag(
        None, "The token budget of a step, for chunked prefill. Default: 8192 on a GPU, 512 on a CPU.", min=1
    )
    spread_steps: int | None = flag(
        None,
        "While streams decode, spread a prompt over up to this many steps: more throughput, but a later first token. "
        f"Default: {DEFAULT_SPREAD_STEPS} for a dense model on a GPU, without draft tokens or stages; else 1.",
        min=1,
    )
    target_itl: float | None = flag(
        None,
        "Size prompt chunks so that streams get a token at least this often, in ms. "
        f"Default: {DEFAULT_TARGET_ITL:g} for automatic roles, and for the shared node that `up` starts on one GPU.",
        min=1,
    )
    reserved_decode_tokens: int = flag(256, "Output tokens that are preallocated with each prompt.", min=0)
    local_prefill_below: int | None = flag(
        None,
        "Fewer uncached tokens than this are prefilled on the decode node. 0 always transfers. Default: measured.",
        min=0,
    )
    threads: int | None = flag(None, "CPU threads per rank. Default: the cores, shared out.", min=1)
    watchdog_seconds: int | None = flag(
        None, "A node that is stuck for this long exits. Default: 30 on a GPU, 300 on a CPU.", min=1
    )
    quarantine_limit: float = flag(
        0.25, "A node with more than this share of its pool stuck in quarantine is restarted.", min=0, max=1
    )
    quarantine_seconds: float = flag(30.0, "Pages count as stuck after this long in quarantine.", min=0)
    failure_prob: float = flag(
        0.0,
        "For tests: the share of hand-offs that are made to fail.",
        min=0,
        max=1,
        envvar=["KVRELAY_FAILURE_PROB", "DISAGGREGATION_TEST_FAILURE_PROB"],
    )
    faults: str | None = flag(None, "For tests: faults to inject, as in write_delay=0.5,corrupt=0.1@1.")
    fault_seed: int | None = flag(None, "Makes the injected faults repeatable.")

    def without_expert_parallelism(self) -> Self:
        """The settings for a node of one replica, beside others that are data-parallel."""
        return replace(self, **{name: getattr(NodeSettings, name) for name in EXPERT_PARALLEL_SETTINGS})


@dataclass(frozen=True)
class RouterSettings(TlsSettings):
    """A router's API, access control, limits and logging."""

    served_model_name: str | None = flag(None, "The name that clients use. Default: --model.")
    api_key: str | None = flag(None, "The key that clients must send, as a bearer token or in x-api-key.")
    key_file: str | None = flag(
        None, "A YAML file of tenants, each with its keys, models and limits. It is read again whenever it changes."
    )
    metrics_key: str | None = flag(
        None, "With --key-file, the bearer token for which /metrics shows all tenants' usage. It opens no other route."
    )
    admin_key: str | None = flag(
        None, "The bearer token for /cluster and admin routes. Without it, only this host can use them, on loopback."
    )
    allowed_hosts: str | None = flag(
        None,
        "Without --api-key: the names of the router or its proxy, and of sites whose pages may call it, with commas.",
    )
    allowed_origins: str | None = flag(
        None, "CORS: the origins whose pages may call the router, as in https://app.example.com, with commas."
    )
    chat_template: str | None = flag(None, "A Jinja file to use in place of the model's chat template.")
    completion_template: Literal["auto", "qwen_coder", "star_coder", "deepseek_coder"] = flag(
        "auto", "How a `suffix` is put into the prompt. auto goes by the tokens in the vocabulary."
    )
    tool_call_parser: ToolCallParserChoice = flag(
        "auto", "How the model writes tool calls. auto goes by the chat template."
    )
    reasoning_parser: ReasoningParserChoice = flag(
        "auto", "How the model marks its reasoning. auto goes by the chat template."
    )
    sampling_defaults: Literal["model", "openai"] = flag(
        "model", "model takes what a request leaves out from generation_config.json."
    )
    skip_tokenizer_init: bool = flag(False, "Load no tokenizer: prompts and answers are token ids.")
    media_hosts: str | None = flag(
        None, "Hosts that media may be fetched from, as in images.example.com,store:9000. Default: only data URLs."
    )
    incremental_streaming_output: bool = flag(False, "/generate streams what is new, and not all so far.")
    store_responses_seconds: float = flag(
        86_400.0, "How long decode nodes keep a response of /v1/responses. 0 stores none.", min=0, max=MAX_STORE_SECONDS
    )
    pairing: PairingPolicy = flag("cost", "The routing policy. cost picks the nodes with the lowest expected TTFT.")
    prefix_index_pages: int = flag(
        DEFAULT_INDEX_PAGES, "The most pages in a router's prefix index. Beyond that, it keeps a sample.", min=1000
    )
    workers: int = flag(1, "Router processes on the one port. Each can use a core.", min=1, max=256)
    max_requests: int = flag(8192, "The most concurrent requests. Beyond that, the answer is 429.", min=1)
    target_ttft: float | None = flag(
        None,
        "In overload, answer 429 to requests that would wait longer for a first token, in ms. Default: queue.",
        min=1,
    )
    max_attempts: int = flag(4, "Attempts in a row for one sequence. The last retry prefills locally.", min=1)
    log_requests: bool = flag(False, "Log a line for each generation request as it ends.")
    log_requests_level: int = flag(
        0, "0: metadata. 1: and sampling parameters. 2: and prompts and answers, shortened. 3: in full.", min=0, max=3
    )
    dump_requests_folder: str | None = flag(None, "Write whole requests there, prompts included, as JSON lines.")
    dump_requests_threshold: int = flag(1000, "Requests in each file of the dump.", min=1)
    dump_requests_gib: float = flag(10.0, "Beyond this size, a router deletes the oldest files that it wrote.", min=0)
    dump_requests_root: str | None = flag(
        None, "/configure_logging may start dumps only within this folder. Default: --dump-requests-folder."
    )
    otlp_endpoint: str | None = flag(None, "Send traces to this OTLP/HTTP collector, as in http://collector:4318.")

    def __post_init__(self) -> None:
        super().__post_init__()
        keys = {"--api-key": self.api_key, "--admin-key": self.admin_key, "--metrics-key": self.metrics_key}
        for name, key in keys.items():
            if key and key.isspace():  # it would match a request that has none
                raise StartupError(f"{name} is blank")
        if self.api_key and self.key_file is not None:
            raise StartupError("--api-key cannot go with --key-file; give that key to a tenant in the file")
        if self.metrics_key and self.key_file is None:
            raise StartupError("--metrics-key needs --key-file: it guards only the tenants' usage")


@dataclass(frozen=True)
class NamedModelSettings:
    """How a node announces its model to the routers, in a cluster of several models."""

    model_name: str | None = flag(
        None, "Routers serve the node's model under this name, beside their own. Default: it is their own --model."
    )
    router_options: str | None = flag(
        None, 'With --model-name: the router\'s flags for this model, as in {"tool_call_parser": "hermes"}.'
    )


@dataclass(frozen=True)
class ClusterSettings:
    """How many nodes run on this host."""

    prefill: int | None = flag(
        None, "Prefill nodes. 0 is the colocated baseline. Default: 1, or on one GPU a shared node for both.", min=0
    )
    decode: int | None = flag(None, "Decode nodes. Default: 1.", min=1)
    nodes: int | None = flag(
        None, "In place of those two: nodes whose roles balance themselves, each with --decode-tp ranks.", min=1
    )
    prefill_tp: int = flag(1, "Tensor-parallel ranks of each prefill node.", min=1)
    decode_tp: int = flag(1, "Tensor-parallel ranks of each decode node.", min=1)
    prefill_pp: int = flag(1, "Pipeline stages of each prefill node.", min=1, max=MAX_STAGES)
    decode_pp: int = flag(1, "Pipeline stages of each decode node.", min=1, max=MAX_STAGES)
    prefill_dp: int = flag(1, "Data-parallel replicas of each prefill node, which divide the experts.", min=1)
    decode_dp: int = flag(1, "Data-parallel replicas of each decode node, which divide the experts.", min=1)
    memory_share: float = flag(
        MEMORY_SHARE, "The share of each device's free memory that its ranks take together.", min=0.01, max=1
    )

    def __post_init__(self) -> None:
        """`serve` gives both roles one layout, even with no prefill nodes, so that is no error."""
        prefill, decode, has_prefill = self.layout("prefill"), self.layout("decode"), self.prefill != 0
        fixed = [name for name in ("prefill", "decode") if getattr(self, name)]
        fixed += [f"prefill_{axis}" for axis, size in prefill.items() if size > 1 and has_prefill]
        fixed += [name for name in ("decode_dp", "decode_pp") if getattr(self, name) > 1]
        if self.nodes and fixed:
            raise StartupError(f"{flag_name(fixed[0])} does not apply with --nodes")
        for axis in ("pp", "dp"):
            if not has_prefill and prefill[axis] not in (1, decode[axis]):
                raise StartupError(f"--prefill-{axis} does not apply with --prefill 0; give --decode-{axis}")

    def layout(self, role: str) -> dict[str, int]:
        """The fields of `RankSettings` for each node of a role."""
        return {axis: getattr(self, f"{role}_{axis}") for axis in ("tp", "pp", "dp")}


@dataclass(frozen=True)
class RankSettings:
    """How one node is spread over processes and hosts."""

    tp: int = flag(1, "Tensor-parallel ranks of each replica, over all the node's hosts.", min=1)
    pp: int = flag(1, "Pipeline stages, each with some of the layers and --tp ranks.", min=1, max=MAX_STAGES)
    dp: int = flag(1, "Data-parallel replicas, each of --tp ranks with a scheduler and a share of the experts.", min=1)
    nnodes: int = flag(1, "Hosts that the ranks are spread over. Run the same command on each.", min=1)
    node_rank: int = flag(0, "Which of those hosts this is.", min=0)
    dist_init_addr: str | None = flag(None, "HOST:PORT on host 0 for the ranks' rendezvous. Needed with --nnodes.")
    local_rank: int = flag(0, "Set for the processes that the command starts by itself.", hidden=True)

    @property
    def size(self) -> int:
        """The node's ranks, over all its hosts."""
        return self.dp * self.pp * self.tp

    @property
    def rank(self) -> int:
        return self.node_rank * (self.size // self.nnodes) + self.local_rank
