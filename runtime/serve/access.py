"""Who may use the server."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sparkport.runtime.serve.errors import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    """Middleware that checks the key, origin and host, since any web page can send requests to loopback."""

    app: ASGIApp
    key: str | None
    origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        await (refusal.response if refusal else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Refusal | None:
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            return Refusal(403, "Web pages may not use this server. Start it with --allow-origin for this page.")
        if self.key is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(token.strip().encode(), self.key.encode()):
                return None
            return Refusal(401, "The API key is wrong or missing. Send Authorization: Bearer KEY.", "invalid_api_key")
        # A page whose own name has been pointed at loopback is of the same origin, but that name is in Host.
        host = headers.get("host", "localhost")
        if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
            return Refusal(403, "Without --api-key, this server answers only as localhost. Use that name, or a key.")
        return None
