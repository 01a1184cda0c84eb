"""A headless Chromium, driven over its DevTools pipe, which takes neither a driver nor a port."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from itertools import count

import pytest

from tests.support.cluster import eventually

_PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(f"--disable-{what}" for what in ("gpu", "quic", "sync", "background-networking", "component-update")),
    *["--no-sandbox"] * (os.geteuid() == 0),  # as root it does not start otherwise
]
_ON_3_AND_4 = ["sh", "-c", 'exec "$0" "$@" 3<&0 4>&1 </dev/null >&2']  # where Chromium looks for its pipe


class Browser:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, count(1), b"", {}
        self.events = []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "the browser has exited"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def visit(self, url, width=1280, scheme="light"):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Page.navigate", url=url)
        self.until("document.readyState === 'complete'")

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def until(self, script):
        return eventually(lambda: self.run(script))

    def texts(self, selector):
        """As a reader sees them, but with single spaces."""
        texts = self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.innerText)")
        return [" ".join(text.split()) for text in texts]

    def shows(self, selector, text):
        eventually(lambda: any(text in each for each in self.texts(selector)))

    def click(self, selector):
        self.run(f"document.querySelector({json.dumps(selector)}).click()")

    def press(self, selector, clicks=1):
        """Clicks with the mouse, on one spot of the screen, whatever is there by then."""
        x, y = self.run(f"""{{
            const target = document.querySelector({json.dumps(selector)});
            target.scrollIntoView({{ block: "nearest" }});
            const {{ x, y, width, height }} = target.getBoundingClientRect();
            [x + width / 2, y + height / 2];
        }}""")
        for click in range(1, clicks + 1):
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=click)

    def is_in_view(self, selector):
        box = self.run(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")
        return 0 <= box["top"] < box["bottom"] <= self.run("innerHeight")

    def type(self, selector, text):
        self.run(f"for (const step of ['focus', 'select']) document.querySelector({json.dumps(selector)})[step]()")
        self.call("Input.insertText", text=text)


@contextmanager
def browser(profile):
    """No script may fail, and none may break the page's security policy."""
    if not (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)):
        pytest.skip("needs chromium-headless-shell or chromium")
    command = [*_ON_3_AND_4, program, *_FLAGS, f"--user-data-dir={profile}"]
    without_dbus = os.environ | {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SYSTEM", "SESSION")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=without_dbus, process_group=0, **pipes) as process:
        try:
            yield (tab := Browser(process))
            tab.run("0")  # collects the last events
            assert tab.heard("Runtime.exceptionThrown") == []
            assert [each for each in tab.heard("Log.entryAdded") if each["entry"]["source"] == "security"] == []
        finally:
            os.killpg(process.pid, signal.SIGKILL)
