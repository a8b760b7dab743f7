"""A small JSON service on a thread of each rank, which answers while the main thread is stuck.

It carries what the host channel cannot: who failed first, and where each rank is during a stall. Requests must
hold the job's token, and nothing received is unpickled.
"""

import hmac
import json
import socket
import threading
from collections.abc import Callable
from typing import Any

Endpoint = tuple[str, int]
_LONGEST_LINE = 1 << 20


class ControlServer:
    def __init__(self, listener: socket.socket, token: str, handlers: dict[str, Callable[..., Any]]) -> None:
        self._listener, self._token = listener, token
        self.handlers = {"hello": lambda: None, **handlers}
        self.endpoint: Endpoint = listener.getsockname()
        threading.Thread(target=self._accept, name="hpcddp-control", daemon=True).start()

    def close(self) -> None:
        try:
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept()
        except OSError:
            pass
        self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            try:
                connection.settimeout(10)
                token, operation, arguments = json.loads(connection.makefile("rb").readline(_LONGEST_LINE))
                if hmac.compare_digest(token, self._token):
                    connection.sendall(json.dumps(["hpcddp", self.handlers[operation](**arguments)]).encode() + b"\n")
            except (OSError, ValueError, TypeError, KeyError):
                pass  # a port scanner, or a peer that has gone


def ask(endpoint: Endpoint, token: str, operation: str, timeout: float, **arguments: Any) -> Any:
    """Send one request. Raises `OSError` unless a rank of this job answers in time."""
    with socket.create_connection(endpoint, timeout) as connection:
        connection.sendall(json.dumps([token, operation, arguments]).encode() + b"\n")
        line = connection.makefile("rb").readline(_LONGEST_LINE)
    if not (line.startswith(b'["hpcddp"') and line.endswith(b"\n")):
        raise ConnectionError("something other than this job answered")
    return json.loads(line)[1]
