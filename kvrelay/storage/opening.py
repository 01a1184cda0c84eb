"""Opens the storage that the settings name."""

from kvrelay.settings import NodeSettings
from kvrelay.storage.base import Storage


def open_storage(settings: NodeSettings, identity: bytes, page_bytes: int, host: str) -> Storage | None:
    """`identity` is all that shapes a page's bytes but its key: the fingerprint, and this rank's heads."""
    return None
