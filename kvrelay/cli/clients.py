"""The commands that are clients of a running router: `kvrelay status` and `kvrelay chat`."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.cli.flags import TLS_CA, check_tls_ca
from kvrelay.net.auth import bearer_token
from kvrelay.net.tls import client_context
from kvrelay.protocol.addresses import one_http_url
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.settings import DEFAULT_PORT, flag

_Message = dict[str, str]
_CONNECT_SECONDS = 10
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)  # every escape sequence starts with one; tab and newline pass


def status(
    url: str = flag(f"http://127.0.0.1:{DEFAULT_PORT}", "The router's URL."),
    admin_key: str | None = flag(None, "The router's --admin-key, if it has one."),
    api_key: str | None = flag(None, "The router's --api-key, if it has that but no --admin-key."),
    tls_ca: str | None = TLS_CA,
    once: bool = flag(False, "Print the table once. That is the default when the output is not a terminal."),
) -> None:
    """Show a live table of the cluster's nodes."""
    from kvrelay.net.router_client import read_cluster

    check_tls_ca(tls_ca, url)
    base, tls = one_http_url(url, "--url"), client_context(tls_ca)
    key = bearer_token(admin_key, "--admin-key") or bearer_token(api_key, "--api-key")

    def table() -> Table:
        return _node_table(asyncio.run(read_cluster(base, key, tls))["nodes"])

    console = Console()
    if once or not console.is_terminal:
        Console(width=None if console.is_terminal else 200).print(table())
        return
    with suppress(KeyboardInterrupt), Live(table(), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            live.update(table(), refresh=True)


def _node_table(nodes: list[dict[str, Any]]) -> Table:
    model = ["model"] if any("model" in node for node in nodes) else []  # only a named model's nodes have one
    role = ["role"] if any("assigned_role" in node for node in nodes) else []  # other nodes are named after theirs
    table = Table(*model, "node", *role, "state", box=None)
    for heading in ("sequences", "free pages", "cached", "held", "quarantined", "prompt tokens", "KV moved"):
        table.add_column(heading, justify="right")
    for node in nodes:
        pages = [node["pages"][state] for state in ("free", "cached", "held", "quarantined")]
        numbers = [f"{number:,}" for number in (node["sequences"], *pages, node["prompt_tokens_computed"])]
        moved = decimal(node["kv_bytes_sent"] + node["kv_bytes_received"])
        names = node | {"role": node.get("assigned_role", node["role"])}
        table.add_row(*(Text(names.get(name, "")) for name in (*model, "id", *role, "state")), *numbers, moved)
    return table


@dataclass(frozen=True)
class ChatSettings:
    """Sampling parameters. The router chooses those that are not set."""

    temperature: float | None = flag(None, "0 is greedy. Default: the model's, or else 1.", min=0)
    top_p: float | None = flag(None, "Sample from the likeliest tokens that add up to this share.", min=0, max=1)
    top_k: int | None = flag(None, "Sample from this many of the likeliest tokens.", min=1)
    seed: int | None = flag(None, "Makes the replies repeatable.")
    max_tokens: int | None = flag(None, "The most tokens in a reply. Default: as many as fit.", min=1)


def chat(
    sampling: ChatSettings,
    url: str = flag(f"http://127.0.0.1:{DEFAULT_PORT}", "The router's URL."),
    api_key: str | None = flag(None, "The router's --api-key, if it has one."),
    tls_ca: str | None = TLS_CA,
    system: str | None = flag(None, "A system prompt."),
) -> None:
    """Chat with the served model. Each line is a message, also when it comes from a pipe."""
    check_tls_ca(tls_ca, url)
    router, at_terminal = _ChatClient(url, api_key, sampling, tls_ca), sys.stdin.isatty()
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if at_terminal:
        _print_status(f"{router.model()}. Ctrl-C stops a reply, /clear forgets the chat, and Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    for line in filter(None, map(str.strip, _typed_lines() if at_terminal else sys.stdin)):
        if line == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            if reply := _print_reply(router.reply(asked), stoppable=at_terminal):
                history = [*asked, {"role": "assistant", "content": reply}]
        except OperatorError as error:
            if not at_terminal:
                raise
            _print_status(f"error: {error}")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing and the arrow keys
    while True:
        try:
            if not sys.stdout.isatty():  # where replies go to a file, the prompt must not
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            _print_status("")
        except EOFError:
            _print_status("")
            return


def _print_reply(pieces: Generator[str, None, None], stoppable: bool) -> str:
    """Prints the reply as it streams, and returns as much of it as was printed."""
    reply = ""
    try:
        with closing(pieces), suppress(KeyboardInterrupt) if stoppable else nullcontext():
            for piece in pieces:
                reply += piece
                print(_CONTROL_CHARACTERS.sub("", piece), end="", flush=True)
    except OperatorError:
        print(end="\n" if reply else "", flush=True)
        raise
    print(flush=True)
    return reply


def _print_status(text: str) -> None:
    print(_one_line(text), file=sys.stderr, flush=True)


def _one_line(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", " ".join(text.split()))


class _ChatClient:
    def __init__(self, url: str, api_key: str | None, sampling: ChatSettings, tls_ca: str | None = None) -> None:
        self._url, self._tls = one_http_url(url, "--url"), client_context(tls_ca)
        key = bearer_token(api_key, "--api-key") or ""
        self._headers = {"Content-Type": b"application/json", "Authorization": f"Bearer {key}".encode()}
        self._options = {name: value for name, value in asdict(sampling).items() if value is not None}

    def model(self) -> str:
        with self._open("GET", "/v1/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def reply(self, messages: list[_Message]) -> Generator[str, None, None]:
        """Streams the reply's text. Closing the generator closes the connection, which aborts the request."""
        body = json.dumps({"messages": messages, "stream": True, "separate_reasoning": False, **self._options})
        with self._open("POST", "/v1/chat/completions", body) as response:
            for data in (line[6:].strip() for line in response if line.startswith(b"data: ")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise StartupError(f"the reply failed: {_error_message(event)}")
                yield event["choices"][0]["delta"].get("content", "")
        raise StartupError("the connection ended before the reply did")

    @contextmanager
    def _open(self, method: str, path: str, body: str | None = None) -> Iterator[HTTPResponse]:
        parts = urlsplit(self._url)
        kind = partial(HTTPSConnection, context=self._tls) if parts.scheme == "https" else HTTPConnection
        try:
            with closing(kind(parts.netloc, timeout=_CONNECT_SECONDS)) as connection:
                connection.request(method, parts.path + path, body, self._headers)
                if body:
                    connection.sock.settimeout(None)  # a reply may wait in a queue for any time
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise StartupError(f"the router answered {response.status}: {_http_error_message(response)}")
                    yield response
        except (OSError, HTTPException) as error:
            raise StartupError(_one_line(f"no kvrelay router answers at {self._url}: {error}")) from error
        except (ValueError, LookupError, TypeError) as error:
            raise StartupError(f"what answers at {self._url} is not a kvrelay router") from error


def _http_error_message(response: HTTPResponse) -> str:
    try:
        return _error_message(json.load(response))
    except (ValueError, LookupError, TypeError):  # a proxy's page
        return _one_line(response.reason)


def _error_message(body: dict[str, Any]) -> str:
    return _one_line(str(body["error"]["message"]))
