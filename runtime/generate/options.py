"""What can be asked of one answer, in Python, at the command line and over HTTP alike."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.sampling import Sampling, Whole
from sparkport.runtime.language.messages import JsonObject, Tool
from sparkport.runtime.progress import note

_TRUNCATIONS = ("top_k", "top_p", "min_p")
_CONFIG_NAMES = {"max_new_tokens": "max_tokens", "stop_strings": "stop"} | {
    name: name for name in ("temperature", *_TRUNCATIONS, "repetition_penalty", "presence_penalty", "frequency_penalty")
}
_TRANSFORMERS_TOP_K = 50
# Keys that change transformers' tokens and are not applied here, each with the value at which it does nothing.
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "min_length": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}

Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]],
    Field(max_length=64),
    BeforeValidator(lambda raw: [raw] if isinstance(raw, str) else raw),
]


class Options(Sampling):
    max_tokens: Annotated[Whole, Field(ge=1)] | None = None
    stop: Stops = []
    json_schema: JsonObject | None = None
    tools: list[Tool] = []
    tool_choice: str = "auto"
    """`auto`, `none`, `required` or a tool's name."""
    documents: list[JsonObject] = []
    thinking: bool = True
    chat: bool = True
    speculate: bool | None = None
    """Whether to speculate; by default, whichever is faster on the back end."""
    parse_special: bool = False
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    generation_config: bool = False

    @classmethod
    def of(cls, config: JsonObject | None, **raw: Any) -> Self:
        """Return the options that are not None, over the model's generation `config` if they ask for it."""
        raw = {name: value for name, value in raw.items() if value is not None}
        options = cls.parse(raw, "A generation option", "Correct it.")
        samples = any(name in raw for name in _TRUNCATIONS)
        if options.generation_config:
            defaults = _defaults(config)
            options = cls.parse(defaults | raw, "The model's generation_config.json", "Pass that option yourself.")
            samples |= bool(config and config.get("do_sample"))
        if "temperature" not in raw and not (samples and options.temperature):
            return options.replace(temperature=float(samples))
        return options

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def constrained(self) -> bool:
        return self.must_call or self.json_schema is not None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [tool["function"]["name"] for tool in self.tools]
        if self.must_call and not (self.tool_choice in names or (names and self.tool_choice == "required")):
            raise ValueError(f"tool_choice is {self.tool_choice!r}, but the tools are {names}")
        for name in ("tools", "documents", "chat_template_kwargs", "continue_final_message"):
            if getattr(self, name) and not self.chat:
                raise ValueError(f"{name} needs the chat template, which a raw prompt skips")
        if taken := self.chat_template_kwargs.keys() & {"messages", "tools", "documents", "add_generation_prompt"}:
            raise ValueError(f"chat_template_kwargs cannot set {min(taken)}, which is set by another option")
        if self.continue_final_message and self.constrained:
            raise ValueError("continue_final_message cannot be combined with a schema or a forced tool call")
        return self


def _defaults(config: JsonObject | None) -> JsonObject:
    if config is None:
        raise SparkportError("This bundle has no record of generation_config.json. Build it again, or pass the values.")
    if ignored := [key for key, inert in _NOT_APPLIED.items() if config.get(key) not in (None, inert)]:
        note(f"Warning: not applied from generation_config.json: {', '.join(ignored)}.")
    defaults = {name: config[key] for key, name in _CONFIG_NAMES.items() if config.get(key) is not None}
    return {"top_k": _TRANSFORMERS_TOP_K} | defaults if config.get("do_sample") and "top_k" not in config else defaults
