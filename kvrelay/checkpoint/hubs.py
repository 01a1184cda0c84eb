"""Downloads from the Hugging Face Hub or from ModelScope, by a name of the form `[modelscope:]ORG/NAME[@REVISION]`.

The hub and the revision are part of the name, so they apply wherever a name does: to drafts, adapters and updates too.
"""

import os
import re
from pathlib import Path

from kvrelay.protocol.errors import CheckpointError, StartupError

MODELSCOPE = "modelscope:"

_REVISION = r"\w[\w.+-]*(/\w[\w.+-]*)*"  # it becomes a path in ModelScope's cache
HUB_NAME = re.compile(rf"(?P<hub>{MODELSCOPE})?(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>{_REVISION}))?")


def is_hub_name(model: str) -> bool:
    """A path that exists is never one."""
    return bool(HUB_NAME.fullmatch(model)) and not os.path.exists(model)


def with_revision(model: str, revision: str | None) -> str:
    """The name for `--model` and `--revision` together."""
    if not revision:
        return model
    if not is_hub_name(model):
        raise StartupError(f"--revision needs a name on a hub, which {model!r} is not")
    if "@" in model:
        raise StartupError(f"--model {model} has a revision already; leave --revision out")
    if not re.fullmatch(_REVISION, revision):
        raise StartupError(f"--revision takes a branch, a tag or a commit, not {revision!r}")
    return f"{model}@{revision}"


def plain_name(model: str) -> str:
    """The name without its hub and revision, by which clients ask for the model."""
    return model.removeprefix(MODELSCOPE).partition("@")[0] if is_hub_name(model) else model


def download(name: str, patterns: list[str], refusal: str) -> Path:
    """Downloads the files that match. `refusal` says why a hub was asked, and begins the message of any error."""
    if not (parts := HUB_NAME.fullmatch(name)):
        raise CheckpointError(f"{refusal}, nor a name on a hub such as ORG/NAME or ORG/NAME@REVISION")
    fetch = _from_modelscope if parts["hub"] else _from_hugging_face
    try:
        return fetch(parts["repo"], parts["revision"], patterns)
    except Exception as error:  # the hubs' clients let their HTTP libraries' own errors through
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{refusal}, and the hub did not supply it: {cause}") from error


def _from_hugging_face(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))


def _from_modelscope(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        from modelscope_hub import HubApi
    except ImportError as error:
        raise CheckpointError("ModelScope needs `pip install 'kvrelay[modelscope]'`") from error
    from huggingface_hub import is_offline_mode

    # Otherwise the client asks the host's cloud metadata service for its region.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    options = {"revision": revision, "allow_patterns": patterns, "local_files_only": is_offline_mode()}
    return Path(HubApi().download_repo(repo, "model", **options))
