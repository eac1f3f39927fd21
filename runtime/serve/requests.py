"""The bodies of OpenAI's two completion requests. An unknown field is refused, since it might change the answer."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, StrictStr, model_validator

from sparkport.runtime.generate.options import Options, Stops
from sparkport.runtime.generate.sampling import Sampling, Whole
from sparkport.runtime.language.json_schema import as_dict, as_list
from sparkport.runtime.language.messages import Conversation, JsonObject
from sparkport.runtime.schema import Record

MAX_CHOICES = 128

# They label a request or tune a cloud service, and change no answer.
_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity", "cache_prompt"}
_LABELS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# To llama.cpp's and Ollama's clients, -1 means no limit.
_NO_LIMIT = BeforeValidator(lambda raw: None if raw == -1 else raw)
MaxTokens = Annotated[Annotated[Whole, Field(ge=1)] | None, _NO_LIMIT]
TopCount = Annotated[Whole, Field(ge=0, le=20)]


class Part(Record):
    model_config = ConfigDict(extra="ignore")


class StreamOptions(Part):
    include_usage: bool = False


class NamedSchema(Part):
    form: JsonObject = Field(alias="schema")


class ResponseFormat(Record):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('write {"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}')
        return self

    @property
    def form(self) -> JsonObject | None:
        if self.json_schema:
            return self.json_schema.form
        return {"type": "object"} if self.type == "json_object" else None


class Body(Record):
    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        json.dumps(raw, allow_nan=False)  # the parser takes NaN and 1e999, which no answer could repeat
        return {name: value for name, value in raw.items() if value is not None and name not in _LABELS}


def _without_empty(stop: Any) -> Any:
    return [text for text in (stop if isinstance(stop, list) else [stop]) if text != ""]


class Request(Body, Sampling):
    model: str = ""
    """Any name will do, since there is one model."""
    max_tokens: MaxTokens = None
    seed: Annotated[Whole, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[Stops, BeforeValidator(_without_empty)] = []
    response_format: ResponseFormat = ResponseFormat()
    speculate: bool | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def options(self, config: JsonObject | None, choice: int) -> Options:
        """Return the request's options.

        OpenAI's API samples by default: here by the model's settings, or at temperature 1.
        """
        raw = {name: getattr(self, name) for name in self.model_fields_set & Options.model_fields.keys()}
        raw |= {"json_schema": self.response_format.form, "generation_config": True, **self._more_options()}
        if self.seed is not None:
            raw["seed"] = (self.seed + choice) % 2**64
        return Options.of({"top_k": 0} | (config or {}) | {"do_sample": True}, **raw)

    def _more_options(self) -> dict[str, Any]:
        return {}


def _tool_name(choice: Any) -> Any:
    function = choice.get("function") if isinstance(choice, dict) else None
    return function.get("name") if isinstance(function, dict) else choice


class ChatRequest(Request, Conversation):
    max_completion_tokens: MaxTokens = None
    tool_choice: Annotated[str, BeforeValidator(_tool_name)] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Effort = "medium"
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    modalities: tuple[Literal["text"]] = ("text",)

    @model_validator(mode="before")
    @classmethod
    def _only_allowed_tools(cls, raw: Any) -> Any:
        if not (allowed := as_dict(as_dict(as_dict(raw).get("tool_choice")).get("allowed_tools"))):
            return raw
        names = [*map(_tool_name, as_list(allowed.get("tools")))]
        tools = [tool for tool in as_list(raw.get("tools")) if _tool_name(tool) in names]
        return raw | {"tools": tools, "tool_choice": allowed.get("mode", "auto")}

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise ValueError("add_generation_prompt may be false only with continue_final_message")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def _more_options(self) -> dict[str, Any]:
        thinking = self.reasoning_effort not in ("none", "minimal")
        return {"max_tokens": self.max_completion_tokens or self.max_tokens, "thinking": thinking}


def _batch(prompt: Any) -> Any:
    single = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
    return [prompt] if single else prompt


class CompletionRequest(Request):
    prompt: Annotated[list[StrictStr | list[StrictInt]], Field(min_length=1), BeforeValidator(_batch)]
    max_tokens: Annotated[Annotated[Whole, Field(ge=0)] | None, _NO_LIMIT] = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompts times n is over the limit of {MAX_CHOICES}")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    def _more_options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens or None, "chat": False}
