"""A request's answer as OpenAI's streamed choices, and the whole answer that they add up to."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.reply import Piece, Reply
from sparkport.runtime.generate.sampling import Score, score
from sparkport.runtime.generate.task import Generation
from sparkport.runtime.language.messages import ToolCall
from sparkport.runtime.serve.errors import Refusal
from sparkport.runtime.serve.requests import ChatRequest, CompletionRequest, Request

Json = dict[str, Any]


class Answer(ABC):
    """One request's answer.

    `choices` runs the model and yields at every token, so it can be stopped between any two.
    """

    kind: str
    streamed_kind: str
    prefix: str

    def __init__(self, model: LanguageModel, body: bytes, parse_special: bool) -> None:
        self.request, self._model, self._parse_special = self._parse(body), model, parse_special
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0

    def choices(self, model: LanguageModel) -> Generator[Json, None, None]:
        self._model = model  # it may have been loaded again while the request waited
        yield from self._choices()

    @abstractmethod
    def _parse(self, body: bytes) -> Request: ...

    @abstractmethod
    def _choices(self) -> Iterator[Json]: ...

    def events(self, choice: Json) -> list[str]:
        """Return the server-sent events that stream a choice."""
        return [_event(self._head | {"object": self.streamed_kind, "choices": [choice]})]

    def last_events(self, refusal: Refusal | None) -> list[str]:
        if refusal:
            return [_event(refusal.body)]
        usage = _event(self._head | {"object": self.streamed_kind, "choices": [], "usage": self.usage})
        return [usage] * self.request.stream_options.include_usage + ["data: [DONE]\n\n"]

    def whole(self, streamed: Iterable[Json]) -> Json:
        choices = dict[int, Json]()
        for choice in streamed:
            _add(choices.setdefault(choice["index"], {}), choice)
        return self._head | {"object": self.kind, "choices": list(choices.values()), "usage": self.usage}

    @property
    def usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _options(self, choice: int) -> Options:
        options = self.request.options(self._model.tokenizer.chat.generation, choice)
        return options.replace(parse_special=self._parse_special)

    def _count(self, index: int, report: Generation) -> None:
        self._completion_tokens += len(report.tokens)
        if index % self.request.n == 0:  # the choices of one prompt share it
            self._prompt_tokens += report.prompt_tokens
            self._cached_tokens += report.reused_tokens

    def _spelling(self, token: int) -> str:
        return self._model.grammars.token_bytes(token).decode(errors="backslashreplace")


class ChatAnswer(Answer):
    kind, streamed_kind, prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"
    request: ChatRequest

    def __init__(self, model: LanguageModel, body: bytes, parse_special: bool) -> None:
        super().__init__(model, body, parse_special)
        options = self._options(0)
        unread = model.tokenizer.unread(None if options.must_call else options.offered_tools, None)
        for field in unread or model.tokenizer.unread(None, options.documents):
            fix = "Leave them out" + ', or force a call with tool_choice "required"' * (field == "tools")
            raise Refusal(400, f"This model's chat template takes no {field}. {fix}.", param=field)

    def _parse(self, body: bytes) -> ChatRequest:
        return ChatRequest.model_validate_json(body)

    def _choices(self) -> Iterator[Json]:
        for index in range(self.request.n):
            reply, calls = self._model.reply(self.request.messages, self._options(index)), 0
            yield _choice(index, delta={"role": "assistant", "content": ""})
            with closing(iter(reply)) as pieces:
                for piece in pieces:
                    yield _choice(index, delta=self._delta(piece, calls), logprobs=self._logprobs(piece))
                    calls += len(piece.parts.calls)
                    if piece.parts.reasoning:
                        self._reasoning_tokens = len(reply.report.tokens)
            self._count(index, reply.report)
            yield _choice(index, delta={}, finish_reason=_finish(reply.report, calls))

    def whole(self, streamed: Iterable[Json]) -> Json:
        whole = super().whole(streamed)
        for choice in whole["choices"]:
            message = choice["message"] = choice.pop("delta") | {"refusal": None}
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = message["content"] if (message["content"] or "").strip() else None
        return whole

    def _delta(self, piece: Piece, earlier_calls: int) -> Json:
        _, reasoning, content, new = piece.parts
        numbered = enumerate(new, earlier_calls)
        calls = [_call(index, call) for index, call in numbered if self.request.parallel_tool_calls or index == 0]
        fields = {"reasoning_content": reasoning, "content": content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _logprobs(self, piece: Piece) -> Json | None:
        if not self.request.logprobs:
            return None
        if piece.token in self._model.tokenizer.chat.stop:
            return {"content": []}
        scored = score(piece.logits, piece.token, self.request.top_logprobs)
        top = [self._entry(*pair) for pair in scored.top.items()]
        return {"content": [self._entry(scored.token, scored.logprob) | {"top_logprobs": top}]}

    def _entry(self, token: int, logprob: float) -> Json:
        spelt = list(self._model.grammars.token_bytes(token))
        return {"token": self._spelling(token), "logprob": logprob, "bytes": spelt}


class CompletionAnswer(Answer):
    kind, streamed_kind, prefix = "text_completion", "text_completion", "cmpl"
    request: CompletionRequest

    def _parse(self, body: bytes) -> CompletionRequest:
        return CompletionRequest.model_validate_json(body)

    def _choices(self) -> Iterator[Json]:
        model, request = self._model, self.request
        prompts = [model.tokenize(prompt) if isinstance(prompt, str) else prompt for prompt in request.prompt]
        for prompt in prompts:  # all are checked before any is run
            model.checked_prompt(prompt)
        for index in range(len(prompts) * request.n):
            reply = model.continuation(prompts[index // request.n], self._options(index % request.n))
            yield from self._continue(index, request.prompt[index // request.n], reply)
            self._count(index, reply.report)

    def _continue(self, index: int, prompt: str | list[int], reply: Reply) -> Iterator[Json]:
        request, text = self.request, prompt if isinstance(prompt, str) else self._model.decode(prompt)
        if request.echo:
            yield _choice(index, text=text, logprobs=self._prompt_logprobs(reply.prompt))
        if request.max_tokens != 0:
            with closing(iter(reply)) as pieces:
                for piece in pieces:
                    scored = request.logprobs is not None and score(piece.logits, piece.token, request.logprobs)
                    logprobs = self._logprobs(piece.token, len(text) + piece.offset, scored) if scored else None
                    yield _choice(index, text=piece.parts.text, logprobs=logprobs)
        yield _choice(index, text="", finish_reason="stop" if reply.report.finish == "stop" else "length")

    def _prompt_logprobs(self, prompt: list[int]) -> Json | None:
        if self.request.logprobs is None:
            return None
        logprobs, decode, offset = Json(), self._model.tokenizer.stream(), 0
        for token, scored in zip(prompt, [None, *self._model.scores(prompt, self.request.logprobs)], strict=True):
            _add(logprobs, self._logprobs(token, offset, scored))
            offset += len(decode(token))
        return logprobs

    def _logprobs(self, token: int, offset: int, scored: Score | None) -> Json:
        """Return one token's log-probabilities in OpenAI's form. A prompt's first token has no score."""
        top = dict[str, float]()
        for other, logprob in (scored.top | {token: scored.logprob}).items() if scored else ():
            top.setdefault(self._spelling(other), logprob)
        return {
            "tokens": [self._spelling(token)],
            "token_logprobs": [scored and scored.logprob],
            "top_logprobs": [top or None],
            "text_offset": [offset],
        }


def _choice(index: int, **fields: Any) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | fields


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _call(index: int, call: ToolCall) -> Json:
    function = {"name": call.function.name, "arguments": json.dumps(call.function.arguments, ensure_ascii=False)}
    return {"index": index, "id": call.id, "type": call.type, "function": function}


def _finish(report: Generation, calls: int) -> str:
    if report.finish != "stop":
        return "length"
    return "tool_calls" if calls else "stop"


def _add(total: Json, more: Json) -> None:
    """Add up a stream as a client does: texts and lists grow, and anything else is set once."""
    for name, value in more.items():
        if isinstance(value, dict):
            total[name] = total.get(name) or {}
            _add(total[name], value)
        elif total.get(name) is None:
            total[name] = value
        elif isinstance(value, str | list):
            total[name] += value
