"""Opens the storage that the settings name."""

from hashlib import sha256

from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage.base import Storage
from kvrelay.storage.disk import DiskStorage
from kvrelay.storage.mooncake_store import MooncakeStore


def open_storage(
    settings: NodeSettings, identity: bytes, page_bytes: int, host: str, model: str = ""
) -> Storage | None:
    """The storage that the settings name, if any.

    `identity` is everything but the key that determines a page's bytes: the weights, the fingerprint and this rank's
    heads. `model` is the same for all versions of the weights, and says which pages a flush removes.
    """
    model = sha256(model.encode()).hexdigest()[:16]
    if settings.disk_cache and settings.mooncake_store:
        raise StartupError("give --disk-cache or --mooncake-store, not both")
    if settings.disk_cache:
        return DiskStorage(settings.disk_cache, int(settings.disk_cache_gib * GIB), model, identity, page_bytes)
    if settings.mooncake_store:
        return MooncakeStore(settings, model, identity, page_bytes, host)
    return None
