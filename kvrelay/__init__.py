"""An LLM serving cluster that runs prefill and decode on different nodes."""

from importlib import import_module

__all__ = ["ControlError", "Engine", "RequestError", "StartupError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Every part imports this package, and none of them needs the client."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("kvrelay.client"), name)
