"""A named model's `ModelCard`: how a node makes it from its flags, and how a router reads its settings from it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.protocol.directory import ModelCard, ModelName
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NamedModelSettings, RouterSettings

# The router's settings that describe one model. All others hold for every model.
MODEL_SETTINGS = (
    *("chat_template", "completion_template", "tool_call_parser", "reasoning_parser"),
    *("sampling_defaults", "skip_tokenizer_init"),
)


def new_card(named: NamedModelSettings, model: str) -> ModelCard | None:
    """The card of a node with this `--model`, or None if it serves the routers' own."""
    if named.model_name is None:
        if named.router_options is not None:
            raise StartupError("--router-options needs --model-name; a router has its own flags for its --model")
        return None
    try:
        name = msgspec.convert(named.model_name, ModelName)
    except msgspec.ValidationError:
        rule = "at most 128 letters, digits and `_.-/`, with a letter or digit first and after each `/`"
        raise StartupError(f"--model-name must have {rule}, not {named.model_name!r}") from None
    folder = Path(model).expanduser()
    try:
        options = msgspec.json.decode(named.router_options or "{}", type=dict[str, Any])
        source = options.pop("model", str(folder.absolute()) if folder.is_dir() else model)
        card = {"name": name, "source": source, "options": msgspec.json.encode(options, order="sorted").decode()}
        _validated(options)
        return msgspec.convert(card, ModelCard)
    except ValueError as error:
        raise StartupError(f"--router-options is not valid: {error}") from None


def router_settings(card: ModelCard, settings: RouterSettings) -> RouterSettings:
    """A router's settings for a named model. Those for its own model apply only if the card has that model's name."""
    try:
        options = _validated(msgspec.json.decode(card.options, type=dict[str, Any]))
    except ValueError as error:
        raise StartupError(f"its --router-options are not valid: {error}") from None
    if card.name != settings.served_model_name:
        options = {name: getattr(RouterSettings, name) for name in MODEL_SETTINGS} | options
    return replace(settings, served_model_name=card.name, **options)


def _validated(options: dict[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - MODEL_SETTINGS:
        raise ValueError(f"{min(unknown)!r} is not one of model, {', '.join(MODEL_SETTINGS)}")
    msgspec.convert(options, RouterSettings)
    return options
