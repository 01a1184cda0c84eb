"""URLs are fetched only from listed hosts. Every host here is a server of the test's own, on the loopback address."""

import gzip
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from kvrelay.protocol.errors import OperatorError
from kvrelay.router.media import loader
from kvrelay.router.media.loader import MediaFetcher
from tests.integration.media.harness import body_of, refusal, router_for
from tests.support.cluster import eventually
from tests.support.media_files import fresh_image, saved, to_base64

FILE = saved(fresh_image(seed=3))


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(name, 200))
        self.send_header("Location", unquote(target) or self.path)
        self.send_header("Content-Encoding", "gzip" if name == "packed" else "identity")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(gzip.compress(FILE) if name == "packed" else FILE)
            while name == "endless":
                self.wfile.write(FILE)
        if name == "stalled":
            self.rfile.read(1)  # until the router hangs up

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.place = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def hosts(vlm):
    with serving() as listed, serving() as other, router_for(vlm.folder, media_hosts=listed.place) as router:
        yield router, listed, other
        assert other.asked == []


def body(url):
    return body_of("<image>", image_data=url)


def test_a_listed_host_gives_the_same_as_a_data_url(hosts):
    router, listed, _ = hosts
    for source in (to_base64(FILE), f"http://{listed.place}/a.png", f"HTTP://{listed.place}/to?/a.png"):
        router.post("/generate", body(source))
    first, *others = router.node.submits[-3:]
    assert [each.options for each in others] == [first.options] * 2


def test_by_default_nothing_is_fetched(router, hosts):
    assert "`image_data` is a URL whose host is not in" in refusal(router, body(f"http://{hosts[2].place}/a.png"))


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://{other}/a.png", "--media-hosts"),
        ("http://localhost:{port}/a.png", "--media-hosts"),
        ("http://{listed}@{other}/a.png", "has a user"),
        ("http://{other}#@{listed}/", "--media-hosts"),
        ("ftp://{listed}/a.png", "not http or https"),
        ("http://[", "cannot be fetched"),
        ("https://{listed}/a.png", "cannot be fetched"),
        ("http://{listed}/to?http://{other}/a.png", "redirects to a URL whose host is not"),
        ("http://{listed}/to?//{other}/a.png", "redirects to a URL whose host is not"),
        ("http://{listed}/to?{file}", "local paths are never read"),
        ("http://{listed}/loop", "redirects over 3 times"),
        ("http://{listed}/missing", "answers 404"),
        ("http://{listed}/packed", "is not an image"),
        ("http://{listed}/endless", "has over 1 MiB"),
    ],
)
def test_a_url_that_leads_elsewhere_or_to_no_image_is_refused(hosts, url, words, monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "MAX_FETCHED_BYTES", 2**20)
    (router, listed, other), file = hosts, tmp_path / "a.png"
    file.write_bytes(FILE)
    url = url.format(listed=listed.place, other=other.place, port=other.server_port, file=file.as_uri())
    assert words in refusal(router, body(url))


def test_a_stalled_host_holds_up_nobody_else_and_is_given_up(hosts, monkeypatch):
    router, listed, _ = hosts
    stalled = body(f"http://{listed.place}/stalled")
    with router.abandon("/generate", stalled):
        eventually(lambda: router.processor.media.held_bytes == len(FILE))
        router.post("/generate", body(to_base64(FILE)))
    eventually(lambda: router.processor.media.held_bytes == 0)
    monkeypatch.setattr(loader, "FETCH_SECONDS", 0.1)
    assert "did not arrive within" in refusal(router, stalled)
    monkeypatch.undo()
    monkeypatch.setattr(loader, "REQUEST_SECONDS", 0.1)
    assert "`image_data` were not ready" in refusal(router, stalled, status=408)


@pytest.mark.parametrize(
    "entry", ["*", "*.example.com", "https://example.com", "example.com/a", "a:b", "me@example.com"]
)
def test_the_list_takes_only_hosts(entry):
    with pytest.raises(OperatorError, match="--media-hosts takes HOST or HOST:PORT"):
        MediaFetcher(entry)
