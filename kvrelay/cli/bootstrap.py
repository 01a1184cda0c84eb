"""`kvrelay bootstrap`"""

from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.cli.flags import HOST, LOG_FORMAT, log_as
from kvrelay.net.ports import bind, resolve
from kvrelay.net.trust import Trust
from kvrelay.settings import DEFAULT_BOOTSTRAP_PORT, LogFormat, TrustSettings, flag


def bootstrap(
    settings: EtcdSettings,
    trust_settings: TrustSettings,
    host: str = HOST,
    port: int = flag(DEFAULT_BOOTSTRAP_PORT, "The HTTP port.", min=0, max=65535),
    log_format: LogFormat = LOG_FORMAT,
) -> None:
    """Run a bootstrap server: the directory of live nodes."""
    log_as("bootstrap", log_format)
    trust = Trust.of(trust_settings, resolve(host))
    listener = bind(host, port)
    import uvloop

    from kvrelay.bootstrap.etcd import EtcdStore
    from kvrelay.bootstrap.memory import MemoryStore
    from kvrelay.bootstrap.server import serve
    from kvrelay.bootstrap.state_file import open_state_file

    if settings.etcd is not None:
        uvloop.run(serve(listener, EtcdStore(settings), trust))
        return
    with open_state_file(settings.state_file, listener.getsockname()[1], trust.token) as file:
        uvloop.run(serve(listener, MemoryStore(file), trust))
