"""The bodies of OpenAI's two completion requests. A field that would be ignored is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, StrictStr, model_validator

from sparkport.runtime.generate.options import Options, Stops
from sparkport.runtime.generate.sampling import Sampling, Whole
from sparkport.runtime.language.messages import Conversation, JsonObject
from sparkport.runtime.schema import Record

MAX_CHOICES = 128

# They label a request or tune a cloud service, and change no answer.
_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prediction"}
TopCount = Annotated[Whole, Field(ge=0, le=20)]


class _Part(Record):
    model_config = ConfigDict(extra="ignore")


class StreamOptions(_Part):
    include_usage: bool = False


class NamedSchema(_Part):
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


class Request(Sampling):
    model: str = ""
    """Any name will do, since there is one model."""
    max_tokens: Annotated[Whole, Field(ge=1)] | None = None
    seed: Annotated[Whole, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat()
    speculate: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in _LABELS}

    def options(self, config: JsonObject | None, choice: int) -> Options:
        """OpenAI's API samples unless told not to: here by the model's own settings, or else at temperature 1."""
        given = {name: getattr(self, name) for name in self.model_fields_set & Options.model_fields.keys()}
        given |= {"json_schema": self.response_format.form, "generation_config": True, **self._more_options()}
        if self.seed is not None:
            given["seed"] = (self.seed + choice) % 2**64
        return Options.of({"top_k": 0} | (config or {}) | {"do_sample": True}, **given)

    def _more_options(self) -> dict[str, Any]:
        return {}


def _tool_name(choice: Any) -> Any:
    function = choice.get("function") if isinstance(choice, dict) else None
    return function.get("name") if isinstance(function, dict) else choice


class TemplateKeywords(Record):
    enable_thinking: bool = True


class ChatRequest(Request, Conversation):
    max_completion_tokens: Annotated[Whole, Field(ge=1)] | None = None
    tool_choice: Annotated[str, BeforeValidator(_tool_name)] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] = "medium"
    chat_template_kwargs: TemplateKeywords = TemplateKeywords()
    modalities: tuple[Literal["text"]] = ("text",)

    @model_validator(mode="after")
    def _top_needs_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def _more_options(self) -> dict[str, Any]:
        thinking = self.chat_template_kwargs.enable_thinking and self.reasoning_effort not in ("none", "minimal")
        return {"max_tokens": self.max_completion_tokens or self.max_tokens, "thinking": thinking}


def _batch(prompt: Any) -> Any:
    single = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
    return [prompt] if single else prompt


class CompletionRequest(Request):
    prompt: Annotated[list[StrictStr | list[StrictInt]], Field(min_length=1), BeforeValidator(_batch)]
    max_tokens: Annotated[Whole, Field(ge=0)] = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompts times n is over the limit of {MAX_CHOICES}")
        if not (self.max_tokens or self.echo):
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    def _more_options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens or 1, "chat": False}
