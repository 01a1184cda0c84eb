"""Validates node flags whose mistakes would otherwise show only after the model has loaded, or in an admin command."""

import logging
import os

from kvrelay import faults
from kvrelay.checkpoint.files import is_url
from kvrelay.checkpoint.sharded_save import SaveLocation
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings

log = logging.getLogger(__name__)


def validate_node_args(settings: NodeSettings) -> None:
    faults.parse_faults(settings.faults)
    if not settings.model.strip():  # as an unset shell variable gives; it would name the working folder
        raise StartupError("--model is empty")
    if settings.weights_root:
        _check_weights_root(settings.weights_root)
    if settings.profile_root:
        _make_profile_root(settings.profile_root)


def _check_weights_root(root: str) -> None:
    folder = os.path.expanduser(root)
    if is_url(root):
        try:
            SaveLocation(root)
        except CheckpointError as error:
            raise StartupError(f"--weights-root: {error}") from error
    elif not os.path.exists(folder):  # a trainer or a save may yet make it
        log.warning("--weights-root %s does not exist yet", root)
    elif not os.path.isdir(folder):
        raise StartupError(f"--weights-root {root} is not a folder")


def _make_profile_root(root: str) -> None:
    if is_url(root):
        raise StartupError(f"--profile-root {root} is not a folder")
    try:
        os.makedirs(os.path.expanduser(root), exist_ok=True)
    except OSError as error:
        raise StartupError(f"--profile-root {root} is not a folder, and cannot be made: {error.strerror}") from error
