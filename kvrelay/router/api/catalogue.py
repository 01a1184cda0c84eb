"""What each route is for, and the struct that validates its body."""

from typing import Any, NamedTuple

from kvrelay.router.api import weight_requests as weights
from kvrelay.router.api.aborts import AbortRequest
from kvrelay.router.api.adapter_routes import LoadLora, UnloadLora
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.chat_requests import ChatRequest
from kvrelay.router.api.cluster import RoleChange
from kvrelay.router.api.commands import Timed
from kvrelay.router.api.completions import CompletionRequest
from kvrelay.router.api.embeddings import EmbeddingRequest, EncodeRequest
from kvrelay.router.api.expert_routes import Distribution
from kvrelay.router.api.generate_requests import GenerateRequest, SamplingParams
from kvrelay.router.api.loads import Load
from kvrelay.router.api.logging_route import Change
from kvrelay.router.api.markup_routes import ParseFunctionCall, SeparateReasoning
from kvrelay.router.api.pause_routes import Memory, Pause
from kvrelay.router.api.session_routes import CloseSession, OpenSession, Purged, PurgeSessions, SessionList
from kvrelay.router.api.tokenizing import DetokenizeRequest, TokenizeRequest
from kvrelay.router.api.tuning_routes import InternalState, Profiling, Rpc, Slowing
from kvrelay.router.media.items import KINDS, shapes_of

_Results = Json | list[Json]


class Entry(NamedTuple):
    summary: str
    bodies: tuple[type, ...] = ()  # any one of these
    reply: Any = Json  # its type; None is an empty reply
    media: str = "application/json"  # of the reply
    query: tuple[str, ...] = ()
    takes_file: bool = False


def _for_each(paths: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(paths.split(), entry)


COMMANDS = {
    "/update_weights_from_disk": Entry("Load a checkpoint on every node", (weights.FromDisk,)),
    "/update_weights_from_tensor": Entry("Overwrite weights with safetensors bytes", (weights.FromTensor,)),
    "/update_weights_from_distributed": Entry("Overwrite weights with a group's broadcasts", (weights.FromGroup,)),
    "/update_weights_from_ipc": Entry("Overwrite weights from memory on the nodes' host", (weights.FromIpc,)),
    "/update_weights_from_node": Entry("Copy one node's weights to those that lack them", (weights.FromNode,)),
    "/begin_weight_update": Entry("Open an update of several calls", (weights.Outlined,)),
    "/end_weight_update": Entry("Make an open update one version, or abandon it", (weights.End,)),
    "/update_weight_version": Entry("Rename the weights' version", (weights.Rename,)),
    "/init_weights_update_group": Entry("Join a trainer's torch.distributed group", (weights.Join,)),
    "/destroy_weights_update_group": Entry("Leave a group", (weights.Leave,)),
    "/init_weights_send_group_for_remote_instance": Entry("Have a node lead a group", (weights.JoinToSend,)),
    "/send_weights_to_remote_instance": Entry("Have it broadcast its weights", (weights.Send,)),
    "/get_weights_by_name": Entry("Give a weight's first rows", (weights.Lookup,), list[Any]),
    "/pause_generation": Entry("Stop generating, and keep new requests waiting", (Pause,)),
    "/continue_generation": Entry("End a pause", (Timed,)),
    "/release_memory_occupation": Entry("Give device memory back", (Memory,)),
    "/resume_memory_occupation": Entry("Take it again", (Memory,)),
    "/start_profile": Entry("Record the next steps of every rank", (Profiling,)),
    "/stop_profile": Entry("End that, and name the traces", (Timed,)),
    "/set_internal_state": Entry("Change flags of the running nodes", (InternalState,), list[bool]),
    "/slow_down": Entry("Make every step take longer", (Slowing,)),
    "/freeze_gc": Entry("Exempt all objects so far from garbage collection", (Timed,)),
    "/collective_rpc": Entry("Call a registered method on every rank", (Rpc,)),
}
CATALOGUE = {
    **COMMANDS,
    "/get_weight_version": Entry("Give the name of the weights' version"),
    "/v1/chat/completions": Entry("Answer a chat", (ChatRequest,)),
    "/v1/completions": Entry("Continue, fill in or score texts", (CompletionRequest,)),
    "/v1/embeddings": Entry("Embed texts", (EmbeddingRequest,)),
    "/v1/models": Entry("List the model and its adapters"),
    "/v1/models/{id}": Entry("Describe the model, or an adapter"),
    "/generate": Entry("Continue or score texts, token ids or embeddings", (GenerateRequest,), _Results),
    "/generate_from_file": Entry("Continue the embeddings in a JSON file", reply=_Results, takes_file=True),
    "/encode": Entry("Embed texts, or give a classifier's logits", (EncodeRequest,), _Results),
    "/classify": Entry("Give a classifier's logits", (EncodeRequest,), _Results),
    **_for_each("/tokenize /v1/tokenize", Entry("Turn texts or a chat into token ids", (TokenizeRequest, ChatRequest))),
    **_for_each("/detokenize /v1/detokenize", Entry("Turn token ids into text", (DetokenizeRequest,))),
    "/parse_function_call": Entry("Find the tool calls in a text", (ParseFunctionCall,)),
    "/separate_reasoning": Entry("Part a text's reasoning from its answer", (SeparateReasoning,)),
    "/open_session": Entry("Open a session, and give its id", (OpenSession,), str),
    "/close_session": Entry("Close a session", (CloseSession,), None),
    "/list_sessions": Entry("List the open sessions", reply=SessionList, query=("idle_seconds", "after", "limit")),
    "/purge_sessions": Entry("Close all sessions, or those that are idle or named", (PurgeSessions,), Purged),
    "/abort_request": Entry("End a request, or with the admin key all of them", (AbortRequest,), None),
    **_for_each("/model_info /get_model_info", Entry("Describe the model, in SGLang's fields")),
    **_for_each("/server_info /get_server_info", Entry("Give the router's settings and limits")),
    "/get_load": Entry("Give each decode node's load", reply=list[Load]),
    "/v1/loads": Entry("Give each decode node's load, and the time", query=("dp_rank",)),
    "/health": Entry("Succeed while the router runs", reply=None),
    "/health_generate": Entry("Succeed if a node computes a token in time", reply=None),
    "/ready": Entry("Succeed while a request could be served", reply=None),
    "/metrics": Entry("Give Prometheus series", reply=str, media="text/plain", query=("nodes",)),
    "/dashboard": Entry("Serve the live page", reply=str, media="text/html"),
    "/dashboard/{file}": Entry("Serve a file of the live page", reply=str, media="*/*"),
    "/openapi.json": Entry("Give this description"),
    "/cluster": Entry("Give each node's state, pages and counters"),
    "/cluster/nodes/{id}/drain": Entry("Have a node finish its work and exit"),
    "/cluster/nodes/{id}/role": Entry("Give a node the other role", (RoleChange,)),
    "/flush_cache": Entry("Empty every node's caches", reply=str, media="text/plain"),
    "/start_expert_distribution_record": Entry("Count each expert's tokens, from zero", reply=str, media="text/plain"),
    "/stop_expert_distribution_record": Entry("Stop counting them", reply=str, media="text/plain"),
    "/dump_expert_distribution_record": Entry("Give the counts, by node and layer", reply=Distribution),
    "/load_lora_adapter": Entry("Load an adapter on every node", (LoadLora,)),
    "/unload_lora_adapter": Entry("Unload an adapter from every node", (UnloadLora,)),
    "/configure_logging": Entry("Change what is logged and dumped", (Change,), Change),
}

# The true types of the fields that are decoded later than the rest of their body. msgspec has no union of lists.
_IDS = list[int], list[list[int]]
_PROMPTS = str, list[str], *_IDS
DECODED_LATER: dict[tuple[type, str], tuple[Any, ...]] = {
    (CompletionRequest, "prompt"): _PROMPTS,
    (EmbeddingRequest, "input"): _PROMPTS,
    (EncodeRequest, "input_ids"): _IDS,
    (DetokenizeRequest, "tokens"): _IDS,
    (GenerateRequest, "input_ids"): _IDS,
    (GenerateRequest, "input_embeds"): (list[list[float]], list[list[list[float]]]),
    **{(body, f"{kind}_data"): shapes_of(kind) for body in (GenerateRequest, EncodeRequest) for kind in KINDS},
    (GenerateRequest, "sampling_params"): (SamplingParams, list[SamplingParams]),
}
