"""`kvrelay up`"""

import json
import signal
from contextlib import suppress

from kvrelay.cli.flags import HOST, PORT, log_as
from kvrelay.launch.cluster import LocalCluster
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings

# Long enough to be handed from a prefill node to a decode node at the default --local-prefill-below.
_EXAMPLE = "In two sentences, explain to a curious child why the sky is blue at noon but turns red in the evening."


def up(
    cluster: ClusterSettings, node: NodeSettings, router: RouterSettings, host: str = HOST, port: int = PORT
) -> None:
    """Run a whole cluster on this host.

    Parts that die are restarted. On SIGINT or SIGTERM, requests under way finish first; a second signal ends them.
    """
    log_as("up")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), LocalCluster(cluster, node, router, host, port) as running:
        body = json.dumps({"messages": [{"role": "user", "content": _EXAMPLE}], "max_tokens": 64})
        print(f"\nkvrelay is ready at {running.url}. Try:\n")
        print(f"curl {running.url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n", flush=True)
        running.supervise()
