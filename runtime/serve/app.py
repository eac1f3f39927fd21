"""The server's HTTP routes."""

import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.serve.access import Access
from sparkport.runtime.serve.answers import Answer, ChatAnswer, CompletionAnswer, Json
from sparkport.runtime.serve.errors import Refusal, refusal_for
from sparkport.runtime.serve.responses import ResponsesAnswer
from sparkport.runtime.serve.worker import DOWN, Worker

_ANSWERS = {"/v1/chat/completions": ChatAnswer, "/v1/completions": CompletionAnswer, "/v1/responses": ResponsesAnswer}


def make_app(worker: Worker, key: str | None, origins: Collection[str], parse_special: bool) -> ASGIApp:
    name = worker.model.name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sparkport"}
    card["max_model_len"] = worker.model.context

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"}) if await worker.healthy() else Refusal(503, DOWN).response

    async def models(request: Request) -> Response:
        if request.path_params.get("name", name) != name:
            return Refusal(404, f"The only model here is {name}.", "model_not_found").response
        if not await worker.healthy():  # many clients ask this route whether the server is up
            return Refusal(503, DOWN).response
        return JSONResponse(card if request.path_params else {"object": "list", "data": [card]})

    async def failed(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return refusal_for(error).response
        known = f"GET /health and /v1/models, and POST {', '.join(_ANSWERS)}"
        return Refusal(error.status_code, f"{error.detail}. This server has {known}.").response

    routes = [
        *(Route(path, health) for path in ("/health", "/v1/health")),
        *(Route(path, models) for path in ("/v1/models", "/v1/models/{name:path}")),
        *(Route(path, _Answering(worker, kind, parse_special), methods=["POST"]) for path, kind in _ANSWERS.items()),
    ]
    app = Access(Starlette(routes=routes, exception_handlers={HTTPException: failed, Exception: failed}), key, origins)
    return CORSMiddleware(app, list(origins), ["GET", "POST"], ["*"]) if origins else app


@dataclass(frozen=True)
class _Answering:
    worker: Worker
    answer: Callable[[LanguageModel, bytes, bool], Answer]
    parse_special: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = self.answer(self.worker.model, await self._body(Request(scope, receive)), self.parse_special)
        except ClientDisconnect:
            return
        except Exception as error:
            await refusal_for(error).response(scope, receive, send)
            return
        async with anyio.create_task_group() as tasks:

            async def respond() -> None:
                await self._respond(answer, scope, receive, send)
                tasks.cancel_scope.cancel()

            tasks.start_soon(respond)
            await receive()  # after the body, the only message is that the client has gone
            tasks.cancel_scope.cancel()

    async def _body(self, request: Request) -> bytes:
        limit, body = 2**20 + 16 * self.worker.model.context, bytearray()
        too_large = Refusal(413, f"The body is over the limit of {limit} bytes. Send less.", "request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for block in request.stream():
            body += block
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _respond(self, answer: Answer, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.worker.run(answer.choices)) as choices:
            try:
                first = await anext(choices)  # until then, a fault can still have its own status
                if answer.request.stream:
                    headers = {"Cache-Control": "no-cache"}
                    response = StreamingResponse(_events(answer, first, choices), 200, headers, "text/event-stream")
                    await response.stream_response(send)
                else:
                    await JSONResponse(answer.whole([first] + [rest async for rest in choices]))(scope, receive, send)
            except Exception as error:
                await refusal_for(error).response(scope, receive, send)


async def _events(answer: Answer, first: Json, choices: AsyncIterator[Json]) -> AsyncIterator[str]:
    yield "".join(answer.events(first))
    try:
        async for choice in choices:
            yield "".join(answer.events(choice))
    except Exception as error:
        yield "".join(answer.last_events(refusal_for(error)))
    else:
        yield "".join(answer.last_events(None))
