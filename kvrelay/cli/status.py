"""`kvrelay status`"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.net.keys import bearer_token
from kvrelay.protocol.addresses import one_http_url
from kvrelay.settings import DEFAULT_PORT, flag


def status(
    url: str = flag(f"http://127.0.0.1:{DEFAULT_PORT}", "The router's URL."),
    admin_key: str | None = flag(None, "The router's --admin-key, if it has one."),
    api_key: str | None = flag(None, "The router's --api-key, if it has that but no --admin-key."),
    once: bool = flag(False, "Print the table once. That is the default when the output is not a terminal."),
) -> None:
    """Show a live table of the cluster's nodes."""
    from kvrelay.net.router_client import read_cluster

    base = one_http_url(url, "--url")
    key = bearer_token(admin_key, "--admin-key") or bearer_token(api_key, "--api-key")

    def table() -> Table:
        return _table(asyncio.run(read_cluster(base, key))["nodes"])

    console = Console()
    if once or not console.is_terminal:
        Console(width=None if console.is_terminal else 200).print(table())
        return
    with suppress(KeyboardInterrupt), Live(table(), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            live.update(table(), refresh=True)


def _table(nodes: list[dict[str, Any]]) -> Table:
    table = Table("node", "state", box=None)
    for heading in ("sequences", "free pages", "cached", "held", "quarantined", "prompt tokens", "KV moved"):
        table.add_column(heading, justify="right")
    for node in nodes:
        pages = [node["pages"][state] for state in ("free", "cached", "held", "quarantined")]
        numbers = [f"{number:,}" for number in (node["sequences"], *pages, node["prompt_tokens_computed"])]
        moved = decimal(node["kv_bytes_sent"] + node["kv_bytes_received"])
        table.add_row(Text(node["id"]), Text(node["state"]), *numbers, moved)
    return table
