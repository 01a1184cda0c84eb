"""`kvrelay prefill` and `kvrelay decode`"""

import os
import signal
import time
from collections.abc import Callable

from kvrelay.checkpoint.shard import Shard
from kvrelay.cli.flags import BOOTSTRAP, HOST, LOG_FORMAT, log_as
from kvrelay.cli.imports import lasting
from kvrelay.launch.child import exit_now
from kvrelay.launch.ranks import start_ranks
from kvrelay.launch.slips import refuse_slips
from kvrelay.net.events_config import EventsConfig
from kvrelay.net.ports import advertised_address, bind, resolve, split_address
from kvrelay.net.trust import NO_TRUST, Trust
from kvrelay.protocol.directory import RoleName
from kvrelay.settings import LogFormat, NodeSettings, RankSettings, TimingSettings, TrustSettings, flag


def command(role: RoleName) -> Callable[..., None]:
    def node(
        settings: NodeSettings,
        ranks: RankSettings,
        timing: TimingSettings,
        trust_settings: TrustSettings,
        bootstrap: str = BOOTSTRAP,
        host: str = HOST,
        port: int = flag(0, "The HTTP port, for /health and /ready. 0 picks a free one.", min=0, max=65535),
        advertise_host: str | None = flag(None, "The address that others dial. Default: --host, or the host's name."),
        node_id: str | None = flag(None, "The node's name in /cluster. Default: its role and a random suffix."),
        log_format: LogFormat = LOG_FORMAT,
    ) -> None:
        log_as((node_id or role) + (f" rank {ranks.rank}" if ranks.rank else ""), log_format)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to drain; an import can swallow it
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank warns of a host without a reverse name
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # a waiting thread soon yields its core to another node
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # compiled CPU GEMMs
            os.environ.setdefault(cache, "32")  # each batch size adds some, and the default 1,024 take hundreds of MB
        refuse_slips(settings)
        if ranks.rank == 0:
            EventsConfig.parse(settings.kv_events_config).on(host)
        hosts = host, advertise_host, ranks.dist_init_addr and split_address(ranks.dist_init_addr)[0]
        trust = NO_TRUST if ranks.local_rank else Trust.of(trust_settings, *(resolve(each) for each in hosts if each))
        http = None if ranks.local_rank else bind(host, port)
        advertised = advertised_address(host, advertise_host)
        inherited = {"advertise_host": advertised, "node_id": node_id, "log_format": log_format}
        settings, meeting = start_ranks(role, settings, ranks, inherited)
        with lasting():
            from kvrelay.bootstrap.client import BootstrapClient
            from kvrelay.node.serve import Place, follow, lead

        place = Place(role, node_id, Shard(ranks.rank, ranks.tp), meeting, advertised, exit_now)
        directory = BootstrapClient(bootstrap, trust)
        try:
            if http and ranks.rank == 0:
                exit_now(lead(settings, timing, trust, place, http, directory))
            else:
                follow(settings, place, http, directory)
        except (RuntimeError, OSError, EOFError):
            if meeting:
                time.sleep(1)  # if another rank has died, its lifeline ends us first, with the real cause
            raise
        exit_now()

    node.__name__, node.__doc__ = role, f"Run a {role} node."
    return node
