from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show
from sparkport.runtime.progress import note

if TYPE_CHECKING:
    from sparkport.runtime.serve.server import Server


@command("serve")
def serve(
    bundle: o.BundleOrPackage,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="SPARKPORT_API_KEY", help="The key that clients must send.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let the web pages of this origin call the server.")
    ] = None,
    queue: Annotated[int, Option(min=0, help="The requests that may wait; more get status 429.")] = 32,
    parse_special: o.ParseSpecial = False, backend: o.Backend = "cpu", soc: o.Soc = None, json: o.Json = False,
) -> None:  # fmt: skip
    """Serve OpenAI's HTTP API, until Ctrl-C."""
    served = api.serve(
        bundle, host=host, port=port, api_key=api_key, allow_origin=allow_origin, queue=queue, backend=backend, soc=soc,
        parse_special=parse_special, on_ready=_announce,
    )  # fmt: skip
    show(served, [f"Stopped after {served.requests} requests."], json)


def _announce(server: "Server") -> None:
    note(f"Serving at {server.url}")
