"""`kvrelay up`"""

import json
import logging
import signal
from contextlib import suppress

from kvrelay.cli.flags import HOST, LOG_FORMAT, PORT, log_as
from kvrelay.cli.imports import hide_torch
from kvrelay.launch.cluster import LocalCluster
from kvrelay.settings import ClusterSettings, LogFormat, NodeSettings, RouterSettings, TimingSettings, flag

log = logging.getLogger(__name__)

_EXAMPLE = "In two sentences, explain to a curious child why the sky is blue at noon but turns red in the evening."


def up(
    *,
    host: str = HOST,
    port: int = PORT,
    cluster: ClusterSettings,
    node: NodeSettings,
    router: RouterSettings,
    timing: TimingSettings,
    cluster_secret: str | None = flag(None, "Needed to join nodes that you start yourself. Default: a random one."),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a whole cluster on this host.

    Processes that die are restarted. SIGINT or SIGTERM lets requests in flight finish; a second signal aborts them.
    """
    log_as("up", log_format)
    hide_torch()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    local = LocalCluster(cluster, node, router, host, port, timing=timing, secret=cluster_secret, log_format=log_format)
    with suppress(KeyboardInterrupt), local as running:
        if log_format == "json":
            log.info("kvrelay is ready", extra={"fields": {"url": running.url}})
        else:
            _invite(running.url, needs_key=bool(router.api_key))
        running.supervise()


def _invite(url: str, needs_key: bool) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": _EXAMPLE}], "max_tokens": 64})
    print(f"\nkvrelay is ready at {url}. Try:\n")
    headers = "-H 'Content-Type: application/json'" + (" -H 'Authorization: Bearer KEY'" if needs_key else "")
    print(f"curl {url}/v1/chat/completions {headers} -d '{body}'\n", flush=True)
