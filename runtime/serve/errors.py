"""Errors in OpenAI's form."""

from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from sparkport.runtime.errors import BackendError, DamagedBundle, SparkportError
from sparkport.runtime.generate.language_model import PromptTooLong
from sparkport.runtime.progress import note

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TYPES |= {500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        fault = {"message": message.encode(errors="replace").decode(), "param": param, "code": code}
        self.body: dict[str, Any] = {"error": fault | {"type": _TYPES.get(status, "invalid_request_error")}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case ValidationError():
            fault = error.errors()[0]
            param = ".".join(map(str, fault["loc"])) or None
            cause = "this server does not take it" if fault["type"] == "extra_forbidden" else fault["msg"]
            return Refusal(400, f"{param or 'The body'}: {cause.removeprefix('Value error, ')}.", param=param)
        case PromptTooLong():
            # LangChain and LiteLLM know this error by its words.
            opening = f"The prompt is too long. This model's maximum context length is {error.context} tokens."
            return Refusal(400, f"{opening} {error}", "context_length_exceeded")
        case SparkportError() if not isinstance(error, BackendError | DamagedBundle):
            return Refusal(400, str(error))
    note(f"error: a request failed: {error!r}")
    return Refusal(500, "The model failed. The server's log has the cause.")
