# For type checkers. In `__init__.py`, import-linter would take this for an import of the client by every part.

from kvrelay.client import ControlError, Engine, RequestError, StartupError

__all__ = ["ControlError", "Engine", "RequestError", "StartupError"]
__version__: str
