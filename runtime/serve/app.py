"""The routes."""

import json
import time
from collections.abc import AsyncIterator, Collection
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

from sparkport.runtime.generate.model import Model
from sparkport.runtime.serve.access import Access
from sparkport.runtime.serve.answers import Answer, ChatAnswer, CompletionAnswer, Json
from sparkport.runtime.serve.errors import Refusal, refusal_for
from sparkport.runtime.serve.worker import Worker


def make_app(model: Model, worker: Worker, key: str | None, origins: Collection[str]) -> ASGIApp:
    name = model.bundle.manifest.source.name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sparkport"}
    card["max_model_len"] = model.bundle.settings.context

    async def models(request: Request) -> Response:
        if request.path_params.get("name", name) != name:
            return Refusal(404, f"The only model here is {name}.", "model_not_found").response
        return JSONResponse(card if request.path_params else {"object": "list", "data": [card]})

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        known = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return Refusal(error.status_code, f"{error.detail}. This server has {known}.").response

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/chat/completions", _Completions(model, name, worker, ChatAnswer), methods=["POST"]),
        Route("/v1/completions", _Completions(model, name, worker, CompletionAnswer), methods=["POST"]),
    ]
    app = Access(Starlette(routes=routes, exception_handlers={HTTPException: no_route}), key, origins)
    return CORSMiddleware(app, list(origins), ["GET", "POST"], ["*"]) if origins else app


@dataclass(frozen=True)
class _Completions:
    model: Model
    name: str
    worker: Worker
    answer: type[ChatAnswer | CompletionAnswer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = self.answer(self.model, self.name, await self._body(Request(scope, receive)))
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
        limit, body = 2**20 + 16 * self.model.bundle.settings.context, bytearray()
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
    yield _event(answer.chunk([first]))
    try:
        async for choice in choices:
            yield _event(answer.chunk([choice]))
    except Exception as error:
        yield _event(refusal_for(error).body)
        return
    if answer.request.stream_options.include_usage:
        yield _event(answer.chunk([]) | {"usage": answer.usage})
    yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
