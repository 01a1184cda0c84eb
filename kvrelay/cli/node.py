"""`kvrelay prefill` and `kvrelay decode`"""

import signal
import socket
from collections.abc import Callable

from kvrelay.checkpoint.shard import Shard
from kvrelay.cli.flags import BOOTSTRAP, HOST, log_as
from kvrelay.launch.child import exit_now
from kvrelay.launch.ranks import start_ranks
from kvrelay.net.ports import bind
from kvrelay.protocol.addresses import is_wildcard
from kvrelay.protocol.directory import RoleName
from kvrelay.settings import NodeSettings, RankSettings, flag


def command(role: RoleName) -> Callable[..., None]:
    def node(
        settings: NodeSettings,
        ranks: RankSettings,
        bootstrap: str = BOOTSTRAP,
        host: str = HOST,
        port: int = flag(0, "The HTTP port, for /health and /ready. 0 picks a free one.", min=0, max=65535),
        advertise_host: str | None = flag(None, "The address that others dial. Default: --host, or the host's name."),
        node_id: str | None = flag(None, "The node's name in /cluster. Default: its role and a random suffix."),
    ) -> None:
        log_as((node_id or role) + (f" rank {ranks.rank}" if ranks.rank else ""))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to drain; an import can swallow it
        http = bind(host, port) if ranks.rank == 0 else None
        advertised = advertise_host or (socket.gethostname() if is_wildcard(host) else host)
        settings, meeting = start_ranks(role, settings, ranks, {"advertise_host": advertised, "node_id": node_id})
        from kvrelay.node.serve import Place, follow, lead

        place = Place(Shard(ranks.rank, ranks.tp), meeting, advertised, exit_now)
        if http:
            lead(role, settings, place, http, bootstrap, node_id)
        else:
            follow(settings, place)
        exit_now()

    return node
