"""`kvrelay prefill` and `kvrelay decode`"""

from collections.abc import Callable

from kvrelay.cli.flags import BOOTSTRAP, HOST, log_as
from kvrelay.net.ports import bind
from kvrelay.protocol.directory import RoleName
from kvrelay.settings import NodeSettings, flag


def command(role: RoleName) -> Callable[..., None]:
    def node(
        settings: NodeSettings,
        bootstrap: str = BOOTSTRAP,
        host: str = HOST,
        port: int = flag(0, "The HTTP port, for /health and /ready. 0 picks a free one.", min=0, max=65535),
        advertise_host: str | None = flag(None, "The address that others dial. Default: --host, or the host's name."),
        node_id: str | None = flag(None, "The node's name in /cluster. Default: its role and a random suffix."),
    ) -> None:
        log_as(node_id or role)
        listener = bind(host, port)
        from kvrelay.node.serve import serve

        serve(role, settings, listener, bootstrap, advertise_host, node_id)

    return node
