"""`Engine`: how it starts or joins a cluster, and shuts down. Its other methods are in its base classes."""

import math
import os
from collections.abc import Coroutine
from typing import Any, Self

from kvrelay.client.adapters import Adapters
from kvrelay.client.connection import GRACE_SECONDS, Connection
from kvrelay.client.controls import Controls
from kvrelay.client.inference import Inference
from kvrelay.client.starting import checked
from kvrelay.client.weights import Weights
from kvrelay.net.keys import bearer_token
from kvrelay.protocol.errors import StartupError

TIMEOUT = 3600.0


class Engine(Inference, Weights, Adapters, Controls):
    """Starts a cluster on this host, with any flags of `kvrelay up` as keywords; or joins the one at `url`.

    `timeout` is the most seconds to wait for the start, for an answer, and for room in a cluster that is full.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = TIMEOUT,
        **flags: Any,
    ) -> None:
        flags = checked(flags)
        if url is not None and flags:
            raise StartupError(f"`{min(flags)}` does not apply with `url`, as that cluster is already running")
        connection = self._connect(api_key, admin_key, timeout)
        self._open(connection.start(flags) if url is None else connection.join(url))

    @classmethod
    def on_all_ranks(cls, **keywords: Any) -> Self:
        """Every rank of a torch.distributed trainer calls this. Rank 0 starts or joins, and the others get its URL."""
        from kvrelay.client.trainers import all_ranks

        engine, timeout = cls.__new__(cls), keywords.get("timeout", TIMEOUT)

        def start() -> str:
            cls.__init__(engine, **keywords)
            return engine.url

        with all_ranks(timeout + GRACE_SECONDS) as trainers:
            url = trainers.first(start)
        if not trainers.is_first:  # without a word to the router, which may be out of its reach
            engine._open(engine._connect(keywords.get("api_key"), keywords.get("admin_key"), timeout).aim_at(url))
        return engine

    @property
    def url(self) -> str:
        """The router's."""
        return self._connection.url

    def shutdown(self) -> None:
        """Aborts this engine's requests, and stops a cluster that it started. It may be called again."""
        for name in [*self._groups]:
            self._leave(name)
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _connect(self, api_key: str | None, admin_key: str | None, timeout: float) -> Connection:
        if not 0 < timeout < math.inf:
            raise StartupError(f"`timeout` must be a number of seconds above 0, not {timeout}")
        api_key = bearer_token(api_key or os.environ.get("KVRELAY_API_KEY"), "`api_key`")
        admin_key = bearer_token(admin_key or os.environ.get("KVRELAY_ADMIN_KEY"), "`admin_key`")
        connection = Connection(api_key, admin_key, timeout)
        for part in (Inference, Weights, Adapters, Controls):
            part.__init__(self, connection)
        return connection

    def _open(self, opening: Coroutine[Any, Any, None]) -> None:
        try:
            self._background.run(opening)
        except BaseException:
            self.shutdown()
            raise
