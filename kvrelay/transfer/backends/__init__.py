"""The transfer backends, by the name that `--transfer` takes."""

from kvrelay.transfer.backend import Backend, BackendOptions
from kvrelay.transfer.backends.local import LocalBackend


def open_backend(name: str, options: BackendOptions) -> Backend:
    return {"local": LocalBackend}[name](options)
