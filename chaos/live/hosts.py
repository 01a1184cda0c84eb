"""Network namespaces that stand in for hosts, and partitions between them."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

_CLONE_FS, _CLONE_NEWNS, _CLONE_NEWNET = 0x200, 0x20000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_libc = ctypes.CDLL(None, use_errno=True)
_NOBODY = "02:00:00:00:00:00"  # a hardware address that no interface has


class NoNamespaces(Exception):
    """This machine or this user cannot create network namespaces."""


@contextmanager
def private_network() -> Iterator["Network"]:
    """Moves this thread, and so all that it starts, to a network that has only loopback, and back afterwards."""
    with _new_network() as network, network.enter():
        yield network


@contextmanager
def hosts(count: int) -> Iterator[list["Host"]]:
    """Hosts that reach each other, over one bridge, and nothing else."""
    if not shutil.which("ip"):
        raise NoNamespaces("needs the ip command of iproute2")
    with ExitStack() as stack:
        switch = stack.enter_context(_new_network())
        switch.ip("link add bridge0 up type bridge mcast_snooping 0")
        made = []
        for number in range(1, count + 1):
            host = Host(stack.enter_context(_new_network()).path, f"10.77.0.{number}", f"fd77::{number}")
            switch.ip(
                f"link add port{number} type veth peer name eth0 netns {host.path}",
                f"link set port{number} master bridge0 up",
            )
            host.ip(
                f"address add {host.ipv4}/24 dev eth0", f"address add {host.ipv6}/64 dev eth0 nodad", "link set eth0 up"
            )
            made.append(host)
        yield made


@dataclass(frozen=True)
class Network:
    path: str  # of the namespace; it is also valid in other processes

    @contextmanager
    def enter(self) -> Iterator[Self]:
        """Moves this thread, and so all that it starts, here, and back afterwards."""
        with _returning("net"), _opened(self.path) as namespace:
            _call("setns", namespace, _CLONE_NEWNET)
            yield self

    def ip(self, *commands: str) -> None:
        with Network.enter(self):
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@dataclass(frozen=True)
class Host(Network):
    """Its interface is `eth0`: `host.ip("link set eth0 down")` pulls the cable."""

    ipv4: str
    ipv6: str

    @contextmanager
    def enter(self) -> Iterator[Self]:
        with Network.enter(self), _own_interfaces_in_sysfs():
            yield self


@contextmanager
def cut(these: list[Host], those: list[Host]) -> Iterator[None]:
    """Drops IPv4 packets between the two groups. They are sent to nobody, so that no sender gets an error."""
    sides = [(host, those) for host in these] + [(host, these) for host in those]
    for host, peers in sides:
        host.ip(*(f"neighbour replace {peer.ipv4} dev eth0 lladdr {_NOBODY} nud permanent" for peer in peers))
    try:
        yield
    finally:
        for host, peers in sides:
            host.ip(*(f"neighbour delete {peer.ipv4} dev eth0" for peer in peers))


@contextmanager
def _new_network() -> Iterator[Network]:
    """A new network namespace. The kernel removes it, with its interfaces, once its last process has gone."""
    with ExitStack() as stack:
        with _returning("net"):
            try:
                _call("unshare", _CLONE_NEWNET)
                _raise_loopback()
            except OSError as error:
                raise NoNamespaces(f"needs a network namespace: {error}") from error
            namespace = stack.enter_context(_opened("/proc/thread-self/ns/net"))
        yield Network(f"/proc/{os.getpid()}/fd/{namespace}")


def _raise_loopback() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        name, flags = struct.unpack("16sH22x", fcntl.ioctl(control, _SIOCGIFFLAGS, struct.pack("16s24x", b"lo")))
        if not flags & _IFF_UP:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", name, flags | _IFF_UP))


@contextmanager
def _own_interfaces_in_sysfs() -> Iterator[None]:
    """UCX finds interfaces in /sys, which shows those of the network from which it was mounted."""
    directory = os.getcwd()
    try:
        with _returning("mnt"), tempfile.TemporaryDirectory() as fresh:
            _call("unshare", _CLONE_NEWNS)
            _call("mount", b"none", b"/", None, _MS_REC | _MS_PRIVATE, None)  # or the machine would see what follows
            _call("mount", b"sysfs", fresh.encode(), b"sysfs", 0, None)
            try:
                for part in ("class/net", "devices/virtual/net"):
                    _call("mount", f"{fresh}/{part}".encode(), f"/sys/{part}".encode(), None, _MS_BIND, None)
            finally:
                _call("umount", fresh.encode())
            yield
    finally:
        os.chdir(directory)  # a change of mount namespace resets it


@contextmanager
def _returning(kind: str) -> Iterator[None]:
    path = f"/proc/thread-self/ns/{kind}"
    with _opened(path) as original:
        try:
            yield
        finally:
            if os.stat(path).st_ino != os.fstat(original).st_ino:
                if kind == "mnt":
                    _call("unshare", _CLONE_FS)  # a thread that shares its root with others may not move
                _call("setns", original, 0)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _call(function: str, *arguments: int | bytes | None) -> None:
    if getattr(_libc, function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
