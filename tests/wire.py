"""A loopback proxy that loses messages, to stand between a store and its server."""

import contextlib
import random
import select
import socket
import threading
from urllib.parse import urlsplit


class Wire:
    def __init__(self, url, seed=0):
        self.loss = 0  # the chance that a connection breaks in place of passing on a message
        self.is_down = False
        self.lost_replies = 0
        self._dice, self._port = random.Random(seed), urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_down = True
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            for thread in self._threads:
                thread.join()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._threads.append(threading.Thread(target=self._carry, args=[client]))
                self._threads[-1].start()

    def _carry(self, client):
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            messages = 0
            while not self.is_down:
                for source in select.select([client, server], [], [], 0.02)[0]:
                    data, messages = source.recv(1 << 22), messages + 1
                    if not data or self.is_down:
                        return
                    is_past_sign_in = messages > 12 and len(data) < 10_000
                    if is_past_sign_in and self._dice.random() < self.loss:
                        self.lost_replies += source is server
                        return
                    (server if source is client else client).sendall(data)
