"""A real etcd of one member, and certificates for it."""

import base64
import json
import shutil
import ssl
import subprocess
import urllib.request
from http.client import HTTPException
from pathlib import Path

import pytest

from kvrelay.protocol.addresses import url
from tests.support.cluster import arguments, eventually, free_port


def _need(program):
    if not shutil.which(program):
        pytest.skip(f"needs the program {program}")


class Certificates:
    """An authority, and `server` and `client` pairs that it has signed for loopback, or for the DNS name `name`."""

    def __init__(self, folder, name="localhost"):
        _need("openssl")
        self.folder = folder
        self._make("ca", "/CN=authority", "-addext", "keyUsage=keyCertSign")
        self.ca = folder / "ca.pem"
        signed = ["-CA", self.ca, "-CAkey", folder / "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        self.server = self._make("server", "/O=etcd", *signed, "-addext", f"subjectAltName=IP:127.0.0.1,DNS:{name}")
        self.client = self._make("client", "/O=kvrelay", *signed)  # the gateway refuses a common name

    def _make(self, name, subject, *options):
        cert, key = self.folder / f"{name}.pem", self.folder / f"{name}.key"
        request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-out", cert, "-keyout", key]
        subprocess.run([*request, "-subj", subject, *files, *options], check=True, capture_output=True)
        return cert, key


class Etcd:
    """Keeps its URL and its data from one `start` to the next. `flags` are etcd's own."""

    def __init__(self, folder, host="127.0.0.1", certificates=None, **flags):
        _need("etcd")
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._data, self._log = Path(folder, "etcd-data"), Path(folder, "etcd.log")
        self.port, peer_port = free_port(host), free_port(host)
        self.url, peer = url("https" if certificates else "http", host, self.port), url("http", host, peer_port)
        self._flags = flags | {
            "data_dir": self._data,
            "listen_client_urls": self.url,
            "advertise_client_urls": self.url,
            "listen_peer_urls": peer,
            "initial_advertise_peer_urls": peer,
            "initial_cluster": f"default={peer}",
        }
        tls = ssl.create_default_context(cafile=certificates and certificates.ca)
        if certificates:
            tls.load_cert_chain(*certificates.client)
            cert, key = certificates.server
            self._flags |= {"cert_file": cert, "key_file": key, "trusted_ca_file": certificates.ca}
            self._flags |= {"client_cert_auth": "true"}
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        self._opener = urllib.request.build_opener(*handlers)
        self.process = None

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(["etcd", *arguments(**self._flags)], stdout=log, stderr=log)
        try:
            eventually(self._answers)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def wipe(self):
        shutil.rmtree(self._data)

    def call(self, path, **body):
        data = json.dumps(body, default=lambda value: base64.b64encode(value).decode()).encode()
        with self._opener.open(f"{self.url}/v3/{path}", data, timeout=10) as response:
            return json.load(response)

    def keys(self):
        listing = self.call("kv/range", key=b"\0", range_end=b"\0")
        return {base64.b64decode(entry["key"]).decode() for entry in listing.get("kvs", ())}

    def require_login(self, user, password, prefix):
        """Turns authentication on, with a user who may touch nothing outside `prefix`."""
        for name in ("root", user):
            self.call("auth/user/add", name=name, password=password)
            self.call("auth/role/add", name=name)
            self.call("auth/user/grant", user=name, role=name)
        keys = {"key": f"{prefix}/".encode(), "range_end": f"{prefix}0".encode()}
        self.call("auth/role/grant", name=user, perm={"permType": "READWRITE", **keys})
        self.call("auth/enable")

    def _answers(self):
        assert self.process.poll() is None, self._log.read_text()
        try:
            return self.call("maintenance/status").get("leader")
        except (OSError, HTTPException):
            return False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
