"""Serve a bundle over OpenAI's HTTP API."""

import re
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import Field

from sparkport import load
from sparkport.api.arguments import File, Names, names, public
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.schema import Record

_PACKAGES = ("starlette", "uvicorn", "llguidance")


class Served(Record):
    url: str
    requests: int


@public
def serve(
    bundle: File,
    *,
    backend: str = "cpu",
    soc: str | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Field(ge=0, le=65535)] = 8000,
    api_key: str | None = None,
    allow_origin: Names = None,
    queue: Annotated[int, Field(ge=0)] = 32,
    parse_special: bool = False,
    on_ready: Callable[[Any], object] | None = None,
) -> Served:
    """Serve until interrupted. `on_ready` is given the server, which has a `url` and a `stop()` for any thread."""
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise SparkportError(f"Serving needs {', '.join(missing)}. Install 'sparkport[serve]'.")
    from sparkport.runtime.serve.access import is_loopback
    from sparkport.runtime.serve.server import Server, listen
    from sparkport.runtime.serve.worker import Worker

    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise SparkportError("The API key is empty, or has spaces or other than ASCII in it. Choose another.")
    if api_key is None and not is_loopback(host):
        raise SparkportError(f"Other machines could reach {host!r}. Pass --api-key, or leave --host out.")
    origins = [_origin(text) for text in names(allow_origin)]
    with listen(host, port) as listener, closing(Worker(lambda: _ready(bundle, backend, soc), queue)) as worker:
        server = Server(worker, listener, api_key, origins, parse_special)
        with suppress(KeyboardInterrupt):
            if on_ready:
                on_ready(server)
            server.run()
    return Served(url=server.url, requests=server.requests)


def _ready(bundle: File, backend: str, soc: str | None) -> LanguageModel:
    """Load a model, and refuse at once one that has no tokenizer or cannot generate."""
    with ExitStack() as on_failure:
        model = on_failure.enter_context(load(bundle, backend, soc))
        model.tokenize("")
        model.check_ready()
        on_failure.pop_all()
    return model


def _origin(text: str) -> str:
    """Return the origin as a browser writes it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise SparkportError(f"--allow-origin {text!r} is not an origin. Write one such as http://localhost:3000.")
    return origin
