"""`kvrelay doctor`"""

import asyncio
from contextlib import ExitStack
from typing import Literal

from kvrelay.cli.flags import flag_of
from kvrelay.cli.logs import configure_logging
from kvrelay.launch.child import ChildProcess, exit_now
from kvrelay.net.ports import bind, reserve_port, split_address
from kvrelay.protocol.addresses import url
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings, flag


def doctor(
    device: str = flag("auto", "auto, cpu, cuda or cuda:N."),
    transfer: str = flag_of(NodeSettings, "transfer"),
    transfer_protocol: Literal["rdma", "tcp", "ipc"] | None = flag_of(NodeSettings, "transfer_protocol"),
    ib_device: str | None = flag_of(NodeSettings, "ib_device"),
    host: str = flag("127.0.0.1", "This host's address, as the other host reaches it."),
    listen: int | None = flag(None, "Wait on this port for another host's --peer.", min=1, max=65535),
    peer: str | None = flag(None, "HOST:PORT of another host's --listen. Default: a second process on this host."),
) -> None:
    """Check this host, and measure the link between two nodes.

    It lists versions, GPUs and RDMA adapters, and says which transfer backends load.
    """
    configure_logging("doctor")
    if listen and peer:
        raise StartupError("give --listen on one host and --peer on the other, not both")
    listener, other = bind(host, listen) if listen else None, split_address(peer) if peer else None
    from kvrelay.cli import diagnostics
    from kvrelay.engine.devices import find_device
    from kvrelay.transfer.backend import BackendOptions
    from kvrelay.transfer.backends import open_backend

    chosen = find_device(device)
    if not listener:
        for subject, finding in diagnostics.findings(chosen):
            print(f"{subject:<10} {finding}", flush=True)
    backend = open_backend(transfer, BackendOptions(chosen, host, transfer_protocol, ib_device))
    if listener:
        print(f"On the other host, add --peer {url('', host, listen or 0).removeprefix('://')}", flush=True)
        asyncio.run(diagnostics.serve_link_test(backend, chosen, listener))
        exit_now()
    with ExitStack() as stack:
        if other is None:
            other = host, (port := stack.enter_context(reserve_port(host)))
            link_flags = {"transfer": transfer, "transfer_protocol": transfer_protocol, "ib_device": ib_device}
            ChildProcess(
                "doctor", "doctor", {**link_flags, "device": device, "host": host, "listen": port}
            )  # exits with us
        rate = asyncio.run(diagnostics.measure_link_rate(backend, chosen, url("http", *other)))
    print(f"{'link':<10} {rate / 1e9:.2f} GB/s by {backend.reach} on {chosen}, to {peer or 'this host'}; verified")
    exit_now()
