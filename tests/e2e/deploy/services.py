"""Stands in for the cluster's DNS and for kube-proxy."""

import random
import socket
import socketserver
import threading
from contextlib import ExitStack, suppress

from tests.e2e.deploy.chart import selects

_HOSTS_FILE_BYTES = 4096


class Services(ExitStack):
    """Every Service has the address of `host`, so their ports must differ."""

    def __init__(self, host, hosts_file):
        super().__init__()
        self._host, self._hosts_file, self._proxies = host, hosts_file, {}
        hosts_file.touch()

    def route(self, services, pods):
        names = ["127.0.0.1 localhost"]
        for name, service in services.items():
            spec = service["spec"]
            members = [pod for pod in pods if selects({"matchLabels": spec["selector"]}, pod.labels)]
            if spec["clusterIP"] == "None":
                named = [pod for pod in members if pod.spec.get("subdomain") == name]
                domains = name, f"{name}.{service['metadata']['namespace']}"
                names += [f"{pod.host.ipv4} {pod.spec['hostname']}.{each}" for pod in named for each in domains]
                continue
            names.append(f"{self._host.ipv4} {name}")
            (port,) = spec["ports"]
            proxy = self._proxies.get(name) or self._proxies.setdefault(name, self._listen(port["port"]))
            proxy.endpoints = [(pod.host.ipv4, pod.ports[port["targetPort"]]) for pod in members if pod.is_endpoint]
        with self._hosts_file.open("r+") as file:  # in place and at one length, as the pods have it mounted
            file.write("\n".join(names).ljust(_HOSTS_FILE_BYTES, "\n"))

    def _listen(self, port):
        with self._host.enter():
            proxy = self.enter_context(_Proxy((self._host.ipv4, port), _Connection))
            threading.Thread(target=proxy.serve_forever).start()
        self.callback(proxy.shutdown)
        return proxy


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    endpoints = ()


class _Connection(socketserver.BaseRequestHandler):
    """Like kube-proxy, it tries one endpoint and no other."""

    def handle(self):
        if endpoints := self.server.endpoints:
            with suppress(OSError), socket.create_connection(random.choice(endpoints)) as pod:
                threading.Thread(target=_copy, args=(self.request, pod), daemon=True).start()
                _copy(pod, self.request)


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
