"""`kvrelay router`"""

import logging
import os
from dataclasses import replace
from functools import partial

from kvrelay.checkpoint.files import find_model
from kvrelay.cli.flags import BOOTSTRAP, HOST, LOG_FORMAT, PORT, log_as
from kvrelay.cli.imports import hide_torch, lasting
from kvrelay.net.ports import bind_several, resolve
from kvrelay.net.redaction import redact_exception
from kvrelay.net.trust import Trust
from kvrelay.settings import DEFAULT_MODEL, LogFormat, RouterSettings, TimingSettings, TrustSettings, flag


def router(
    settings: RouterSettings,
    timing: TimingSettings,
    trust_settings: TrustSettings,
    model: str = flag(DEFAULT_MODEL, "The nodes' model, for its tokenizer: a hub name or a folder."),
    bootstrap: str = BOOTSTRAP,
    host: str = HOST,
    port: int = PORT,
    wait_for_nodes: int = flag(0, "/ready answers 503 until this many nodes have joined.", min=0),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a router."""
    log_as("router", log_format)
    logging.getLogger("asyncio").addFilter(redact_exception)
    trust = Trust.of(trust_settings, resolve(host))
    listeners = bind_several(host, port, settings.workers)
    hide_torch()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it is given one text at a time; its threads only spin
    with lasting():
        import uvloop

        from kvrelay.launch.workers import run_workers
        from kvrelay.net.origins import is_own_name, parse_allowed_hosts
        from kvrelay.router.seats import Seats
        from kvrelay.router.serve import serve
        from kvrelay.router.text.tokenizer import Tokenizer

    names = parse_allowed_hosts(settings.allowed_hosts) | (set() if is_own_name(host) else {host})
    settings = replace(settings, allowed_hosts=",".join(names))
    folder = find_model(model, weights=False)
    tokenizer = Tokenizer(folder, settings.chat_template, not settings.skip_tokenizer_init)  # once, for all workers
    serve_on = partial(serve, model, tokenizer, settings, timing, trust, bootstrap, wait_for_nodes)
    if settings.workers == 1:
        uvloop.run(serve_on(listeners[0]))
    else:
        seats = Seats(listeners, settings.max_requests)
        run_workers(settings.workers, lambda index: uvloop.run(serve_on(*seats.take(index))), seats.close)
