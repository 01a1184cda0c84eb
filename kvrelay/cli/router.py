"""`kvrelay router`"""

import os
import sys

from kvrelay.cli.flags import BOOTSTRAP, HOST, LOG_FORMAT, PORT, log_as
from kvrelay.net.ports import bind, resolve
from kvrelay.net.trust import Trust
from kvrelay.settings import DEFAULT_MODEL, LogFormat, RouterSettings, TimingSettings, TrustSettings, flag


def router(
    settings: RouterSettings,
    timing: TimingSettings,
    trusting: TrustSettings,
    model: str = flag(DEFAULT_MODEL, "The nodes' model, for its tokenizer: a hub name or a folder."),
    bootstrap: str = BOOTSTRAP,
    host: str = HOST,
    port: int = PORT,
    wait_for_nodes: int = flag(0, "/ready answers 503 until this many nodes have joined.", min=0),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a router."""
    log_as("router", log_format)
    trust = Trust.of(trusting, resolve(host))
    listener = bind(host, port)
    # `transformers` imports torch whenever it can, which would cost the router seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it is given one text at a time; its threads only spin
    import uvloop

    from kvrelay.router.serve import serve

    uvloop.run(serve(model, settings, timing, trust, listener, bootstrap, wait_for_nodes))
