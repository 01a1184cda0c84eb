"""The transfer backends, by the name that `--transfer` takes."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import Backend, BackendOptions

_GROUP = "kvrelay.transfer_backends"
_BUILT_IN = {
    "local": f"{__name__}.local:LocalBackend",
    "mooncake": f"{__name__}.mooncake:open_mooncake",
    "nixl": f"{__name__}.nixl:open_nixl",
}


def backend_names() -> list[str]:
    """The names of all backends, whether or not their libraries are installed."""
    return list(_entries())


def open_backend(name: str, options: BackendOptions) -> Backend:
    entries = _entries()
    if name not in entries:
        raise StartupError(f"there is no transfer backend {name!r}: choose from {', '.join(entries)}")
    try:
        make: Callable[[BackendOptions], Backend] = entries[name].load()
    except (ImportError, AttributeError) as error:
        raise StartupError(f"cannot load the transfer backend {name!r}: {error}") from error
    return make(options)


def _entries() -> dict[str, EntryPoint]:
    entries = {name: EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()}
    for entry in entry_points(group=_GROUP):
        entries.setdefault(entry.name, entry)
    return entries
