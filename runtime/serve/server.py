"""A socket, and the web server on it."""

import socket
from collections.abc import Collection

import uvicorn

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.serve.app import make_app
from sparkport.runtime.serve.connections import Connection
from sparkport.runtime.serve.worker import Worker


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise SparkportError(f"Cannot listen on {host!r}, port {port}: {error}. Change --host or --port.") from None


class Server:
    def __init__(
        self, worker: Worker, listener: socket.socket, key: str | None, origins: Collection[str], parse_special: bool
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self._listener, self._worker = listener, worker
        config = uvicorn.Config(
            make_app(worker, key, origins, parse_special),
            http=Connection,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            log_level="critical",  # it would print a traceback for each request that Ctrl-C ends
        )
        self._server = uvicorn.Server(config)

    @property
    def model(self) -> LanguageModel:
        return self._worker.model

    @property
    def requests(self) -> int:
        """The number of requests that have had their turn."""
        return self._worker.requests

    def run(self) -> None:
        self._server.run([self._listener])

    def stop(self) -> None:
        """Stop serving. Any thread may call this."""
        self._server.should_exit = True
