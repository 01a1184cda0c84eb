"""A ZeroMQ socket between one sender of weights and one receiver, which knows whether the other is there."""

import zmq
from zmq.utils.monitor import recv_monitor_message

MAX_MESSAGE_BYTES = 16 * 2**20
TICK_MILLISECONDS = 50  # between two checks of a silent socket


class Line:
    """A ZeroMQ socket between one sender and one receiver, which knows whether the other end is connected."""

    def __init__(self, kind: int) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()  # so that closing delivers the last message
        self.socket = self._context.socket(kind)
        self.socket.maxmsgsize, self.socket.rcvhwm = MAX_MESSAGE_BYTES, 4
        self._monitor = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._connected = self._disconnected = False

    @property
    def met(self) -> bool:
        self._read_events()
        return self._connected

    @property
    def parted(self) -> bool:
        """Messages that the other end sent before it disconnected can still be read."""
        self._read_events()
        return self._disconnected

    def close(self) -> None:
        self.socket.disable_monitor()
        self._context.destroy(linger=1000 if self.met and not self.parted else 0)

    def _read_events(self) -> None:
        while self._monitor.poll(0):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
            else:
                self._disconnected = self._connected
