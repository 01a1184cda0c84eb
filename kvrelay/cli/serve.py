"""The commands that run servers: `kvrelay up` and `serve`, `router`, `prefill`, `decode` and `bootstrap`."""

import gc
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.checkpoint.files import find_model
from kvrelay.checkpoint.hubs import plain_name, with_revision
from kvrelay.checkpoint.model_card import new_card
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.cli.flags import BOOTSTRAP, HOST, LOG_FORMAT, PORT, REVISION, check_tls_ca, reject_flags
from kvrelay.cli.logs import configure_logging
from kvrelay.launch.child import exit_now, run_workers
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.placement import start_ranks
from kvrelay.launch.validate_args import validate_node_args
from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.net.events_config import KvEventsConfig
from kvrelay.net.ports import advertised_address, await_name, bind, bind_shared, resolve, split_address
from kvrelay.net.redaction import redact_exception
from kvrelay.net.tls import server_context
from kvrelay.protocol.directory import UNNAMED, RoleName
from kvrelay.settings import (
    DEFAULT_BOOTSTRAP_PORT,
    DEFAULT_MODEL,
    DEFAULT_TARGET_ITL,
    ClusterSettings,
    LogFormat,
    NamedModelSettings,
    NodeSettings,
    RankSettings,
    RouterSettings,
    TimingSettings,
    TlsSettings,
    TrustSettings,
    flag,
)

log = logging.getLogger(__name__)

_FIRST_HOST_SECONDS = 300  # for the name of a node's first host to resolve on the others
_EXAMPLE = "In two sentences, explain to a curious child why the sky is blue at noon but turns red in the evening."


def up(
    *,
    host: str = HOST,
    port: int = PORT,
    cluster: ClusterSettings,
    node: NodeSettings,
    router: RouterSettings,
    timing: TimingSettings,
    revision: str | None = REVISION,
    cluster_secret: str | None = flag(None, "Needed to join nodes that you start yourself. Default: a random one."),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a whole cluster on this host.

    Processes that die are restarted. SIGINT or SIGTERM lets requests in flight finish; a second signal aborts them.
    """
    configure_logging("up", log_format)
    hide_torch()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    node = replace(node, model=with_revision(node.model, revision))
    local = LocalCluster(cluster, node, router, host, port, timing=timing, secret=cluster_secret, log_format=log_format)
    with suppress(KeyboardInterrupt), local as running:
        if log_format == "json":
            log.info("kvrelay is ready", extra={"fields": {"url": running.url}})
        else:
            _print_example(running.url, needs_key=bool(router.api_key or router.key_file))
        running.supervise()


def _print_example(url: str, needs_key: bool) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": _EXAMPLE}], "max_tokens": 64})
    print(f"\nkvrelay is ready at {url}. Try:\n")
    headers = "-H 'Content-Type: application/json'" + (" -H 'Authorization: Bearer KEY'" if needs_key else "")
    print(f"curl {url}/v1/chat/completions {headers} -d '{body}'\n", flush=True)


def router(
    settings: RouterSettings,
    timing: TimingSettings,
    trust_settings: TrustSettings,
    model: str = flag(DEFAULT_MODEL, "The nodes' model, for its tokenizer: a hub name or a folder."),
    revision: str | None = REVISION,
    bootstrap: str = BOOTSTRAP,
    host: str = HOST,
    port: int = PORT,
    wait_for_nodes: int = flag(0, "/ready answers 503 until this many nodes have joined.", min=0),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a router."""
    configure_logging("router", log_format)
    logging.getLogger("asyncio").addFilter(redact_exception)
    check_tls_ca(trust_settings.tls_ca, bootstrap)
    server_context(settings)  # a bad certificate is refused here; each worker makes its own context
    auth = ClusterAuth.from_settings(trust_settings, resolve(host))
    listeners = bind_shared(host, port, settings.workers)
    hide_torch()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it is given one text at a time; its threads only spin
    with gc_frozen():
        import uvloop

        from kvrelay.net.http import is_own_name, parse_allowed_hosts
        from kvrelay.router.serve import serve
        from kvrelay.router.tenants.key_file import KeyFile
        from kvrelay.router.tokenizer import Tokenizer
        from kvrelay.router.workers import WorkerSockets

    names = parse_allowed_hosts(settings.allowed_hosts) | (set() if is_own_name(host) else {host})
    served_name = settings.served_model_name or plain_name(model)
    settings = replace(settings, allowed_hosts=",".join(names), served_model_name=served_name)
    key_file = KeyFile(settings.key_file, settings.admin_key) if settings.key_file is not None else None
    folder = find_model(with_revision(model, revision), weights=False)
    tokenizer = Tokenizer(folder, settings.chat_template, not settings.skip_tokenizer_init)  # once, for all workers
    serve_on = partial(serve, model, tokenizer, key_file, settings, timing, auth, bootstrap, wait_for_nodes)
    if settings.workers == 1:
        uvloop.run(serve_on(listeners[0]))
    else:
        sockets = WorkerSockets(listeners, settings.max_requests)
        run_workers(settings.workers, lambda index: uvloop.run(serve_on(*sockets.take(index))), sockets.close)


def node_command(role: RoleName) -> Callable[..., None]:
    def node(
        settings: NodeSettings,
        named: NamedModelSettings,
        ranks: RankSettings,
        timing: TimingSettings,
        trust_settings: TrustSettings,
        revision: str | None = REVISION,
        bootstrap: str = BOOTSTRAP,
        host: str = HOST,
        port: int = flag(0, "The HTTP port, for /health and /ready. 0 picks a free one.", min=0, max=65535),
        advertise_host: str | None = flag(None, "The address that others dial. Default: --host, or the host's name."),
        node_id: str | None = flag(None, "The node's name in /cluster. Default: its role and a random suffix."),
        auto_role: bool = flag(False, "Routers choose whether it prefills, decodes or both.", hidden=role != "decode"),
        log_format: LogFormat = LOG_FORMAT,
    ) -> None:
        name, parallel = node_id or role, ParallelConfig.of(ranks)
        configure_logging(f"{name} {parallel.rank_name()}" if ranks.rank or ranks.dp > 1 else name, log_format)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to drain; an import can swallow it
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank warns of a host without a reverse name
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # a waiting thread soon yields its core to another node
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # compiled CPU GEMMs
            os.environ.setdefault(cache, "32")  # each batch size adds some, and the default 1,024 take hundreds of MB
        validate_node_args(settings)
        if auto_role:
            reject_flags(["auto_role"] if role != "decode" else [], "to a prefill node; give it to `kvrelay decode`")
            reject_flags(["auto_role"] if ranks.size > ranks.tp else [], "with --dp or --pp, which keep no ITL target")
            settings = replace(settings, target_itl=settings.target_itl or DEFAULT_TARGET_ITL)
        check_tls_ca(trust_settings.tls_ca, bootstrap)
        settings = replace(settings, model=with_revision(settings.model, revision))
        card = new_card(named, settings.model)
        if is_leader := parallel.replica_rank == 0:
            KvEventsConfig.parse(settings.kv_events_config).resolved(host)
        first_host = ranks.dist_init_addr and split_address(ranks.dist_init_addr)[0]
        if first_host and ranks.node_rank:
            await_name(first_host, _FIRST_HOST_SECONDS)
        hosts = host, advertise_host, first_host
        auth, http = NO_AUTH, None
        if is_leader or not ranks.local_rank:
            auth = ClusterAuth.from_settings(trust_settings, *(resolve(each) for each in hosts if each))
            http = bind(host, port)
        advertised = advertised_address(host, advertise_host)
        inherited: dict[str, object] = {
            "advertise_host": advertised,
            "node_id": node_id,
            "log_format": log_format,
            "revision": None,
        }
        inherited |= (
            {"host": host, "port": 0, "bootstrap": bootstrap} | asdict(named) | asdict(timing) | asdict(trust_settings)
        )
        settings, rendezvous = start_ranks(role, settings, ranks, inherited)
        with gc_frozen():
            from kvrelay.bootstrap.client import BootstrapClient
            from kvrelay.node.serve import RankInfo, run_follower, run_leader

        rank = RankInfo(role, node_id, parallel, rendezvous, advertised, exit_now, card=card, auto_role=auto_role)
        directory = BootstrapClient(bootstrap, auth, card.name if card else UNNAMED)
        try:
            if http and is_leader:
                exit_now(run_leader(settings, timing, auth, rank, http, directory))
            else:
                run_follower(settings, rank, http, directory)
        except (RuntimeError, OSError, EOFError):
            if rendezvous:
                time.sleep(1)  # if another rank has died, its lifeline ends us first, with the real cause
            raise
        exit_now()

    node.__name__, node.__doc__ = role, f"Run a {role} node."
    return node


def bootstrap(
    settings: EtcdSettings,
    trust_settings: TrustSettings,
    tls_settings: TlsSettings,
    host: str = HOST,
    port: int = flag(DEFAULT_BOOTSTRAP_PORT, "The HTTP port.", min=0, max=65535),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a bootstrap server: the directory of live nodes."""
    configure_logging("bootstrap", log_format)
    auth = ClusterAuth.from_settings(trust_settings, resolve(host))
    reject_flags(["tls_ca"] if trust_settings.tls_ca else [], "to a bootstrap server; for etcd, give --etcd-ca")
    tls, listener = server_context(tls_settings), bind(host, port)
    import uvloop

    from kvrelay.bootstrap.etcd import EtcdStore
    from kvrelay.bootstrap.server import serve
    from kvrelay.bootstrap.store import MemoryStore, open_state_file

    if settings.etcd is not None:
        uvloop.run(serve(listener, EtcdStore(settings), auth, tls))
        return
    with open_state_file(settings.state_file, listener.getsockname()[1], auth.token) as file:
        uvloop.run(serve(listener, MemoryStore(file), auth, tls))


def hide_torch() -> None:
    """Makes torch unimportable. `transformers` imports it if it can, which costs seconds and hundreds of megabytes."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Turns garbage collection off for large imports, which it slows by a fifth, and freezes what they created."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
