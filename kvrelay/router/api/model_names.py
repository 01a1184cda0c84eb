"""`model` and `lora_path`: the base model, or which adapter."""

from collections import Counter
from functools import cache
from typing import Annotated, Protocol

from msgspec import Meta

from kvrelay.checkpoint.lora.sources import names_of_base
from kvrelay.protocol.errors import RequestError
from kvrelay.router.api.bodies import MAX_PROMPTS, Unsupported, per_prompt
from kvrelay.router.api.errors import UnknownModel
from kvrelay.router.requests.choice import Ask
from kvrelay.router.requests.service import Service
from kvrelay.router.routing.roster import NodeView

LoraPath = str | Annotated[list[str | None], Meta(max_length=MAX_PROMPTS)]  # a name for all prompts, or one for each
# Other servers select a LoRA adapter with these. If they were ignored, the base model would answer.
OTHER_ADAPTER_FIELDS: Unsupported = dict.fromkeys(
    ["lora_name", "lora_id", "lora_request", "lora", "adapter_id"], ("", [])
)
_names_of_base = cache(names_of_base)  # parsing a path for each request would add 5% to a short one


class Choosing(Protocol):
    model: str | None
    lora_path: LoraPath


def served_adapters(service: Service) -> list[str]:
    """Returns the names of the LoRA adapters that some decode node has loaded."""
    nodes = service.dispatcher.roster.rankings.get(service.tokenizer.digest) or ()
    return sorted({name for node in nodes for name in node.adapters.named if _is_current(service, node, name)})


def model_named(service: Service, asked: str | None) -> str:
    """Returns the name that a response gives for the requested model or adapter. Raises if it is not served."""
    return _adapter_in(service, asked) or service.model


def choose_adapters(service: Service, body: Choosing, inputs: list[Ask]) -> None:
    """Sets each input's adapter by digest, so that a sequence keeps its adapter if the name is unloaded or reused."""
    by_model = _adapter_in(service, body.model)
    if not (given := body.lora_path or by_model):
        return
    names = [name or "" for name in per_prompt(given, len(inputs), "lora_path")]
    if by_model and set(names) != {by_model}:
        raise RequestError(f"`model` names the adapter {by_model!r}, and `lora_path` something else")
    digests = {name: _adapter_digest(service, name) for name in set(names) if name}
    for name, digest in digests.items():
        if not digest:
            raise _missing_adapter_error(
                service, name, RequestError(f"`lora_path` {name[:200]!r} is not the name of a loaded adapter")
            )
    for each, name in zip(inputs, names, strict=True):
        each.adapter = digests.get(name, "")


def _adapter_in(service: Service, model: str | None) -> str:
    """The adapter that `model` names, as `adapter` or as `base:adapter`. Empty for the base model."""
    if not model:
        return ""
    base, _, name = model.rpartition(":")
    name = name if base in _names_of_base(service.model) else model
    if _adapter_digest(service, name):
        return name
    if model in _names_of_base(service.model):
        return ""
    raise _missing_adapter_error(service, name, UnknownModel(model, service.model))


def _adapter_digest(service: Service, name: str) -> str:
    """Returns the digest of the named adapter, or "". Where nodes differ the majority wins, so all routers agree."""
    nodes = service.dispatcher.roster.rankings.get(service.tokenizer.digest) or ()
    if not (holders := [node for node in nodes if name in node.adapters.named and _is_current(service, node, name)]):
        return ""
    counts = Counter(node.adapters.named[name].digest for node in holders)
    return max(counts, key=lambda digest: (counts[digest], digest))


def _is_current(service: Service, node: NodeView, name: str) -> bool:
    """Whether the node's adapter is the desired one. A frozen or cut-off node may have an older one of that name."""
    wishes, adapter = service.dispatcher.roster.wishes, node.adapters.named.get(name)
    desired_adapter = wishes.adapters.get(name, adapter) if node.matched < wishes.version else adapter
    return bool(adapter and desired_adapter and adapter.digest == desired_adapter.digest)


def _missing_adapter_error(service: Service, name: str, unknown: RequestError) -> RequestError:
    """Returns `unknown` if the adapter surely does not exist, and otherwise a 503."""
    roster = service.dispatcher.roster
    if roster.wishes.adapters.get(name) or any(_is_current(service, node, name) for node in roster.members):
        return RequestError(f"no decode node that has the adapter {name!r} is ready", 503)
    if not roster.rankings.get(service.tokenizer.digest):  # one that is starting may have it in its `--lora`
        return RequestError(f"no decode node is ready, so it is not known whether {name[:200]!r} is an adapter", 503)
    return unknown
