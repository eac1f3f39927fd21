"""A socket, and the web server on it."""

import socket
from collections.abc import Collection
from contextlib import closing

import uvicorn

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.model import Model
from sparkport.runtime.serve.app import make_app
from sparkport.runtime.serve.worker import Worker

_SECONDS_TO_FINISH = 2


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise SparkportError(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port.") from None


class Server:
    def __init__(
        self, model: Model, listener: socket.socket, key: str | None, origins: Collection[str], queue: int
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self.model, self._listener, self._worker = model, listener, Worker(queue)
        config = uvicorn.Config(
            make_app(model, self._worker, key, origins),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        self._server = uvicorn.Server(config)

    @property
    def requests(self) -> int:
        """How many have had their turn."""
        return self._worker.requests

    def run(self) -> None:
        with closing(self._worker):
            self._server.run([self._listener])

    def stop(self) -> None:
        """From any thread."""
        self._server.should_exit = True
