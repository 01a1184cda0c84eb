"""Refuses mistakes in a node's flags that would otherwise show only after the model has loaded, or in a command."""

import os

from kvrelay import faults
from kvrelay.checkpoint.files import is_url
from kvrelay.checkpoint.lora.sources import blaming
from kvrelay.checkpoint.shards import Location
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings


def refuse_slips(settings: NodeSettings) -> None:
    faults.parse(settings.faults)
    if not settings.model.strip():  # as an unset shell variable gives; it would name the working folder
        raise StartupError("--model is empty")
    if settings.weights_root and is_url(settings.weights_root):
        with blaming("--weights-root"):
            Location(settings.weights_root)
    elif settings.weights_root:
        _need_folder("--weights-root", settings.weights_root)
    if settings.profile_root:
        _need_folder("--profile-root", settings.profile_root)


def _need_folder(flag: str, path: str) -> None:
    if not os.path.isdir(os.path.expanduser(path)):
        raise StartupError(f"{flag} {path} is not a folder")
