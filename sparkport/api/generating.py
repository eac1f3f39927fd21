"""Answer a prompt."""

import json
from collections.abc import Callable, Iterable
from typing import Any, Literal

from sparkport import load
from sparkport.api.arguments import File, Names, path, public
from sparkport.runtime.backends.base import Where
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.sampling import Real, Whole
from sparkport.runtime.language.messages import Conversation, Message
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record
from sparkport.runtime.text import read_json

_JSON_OPTIONS = ("json_schema", "tools", "documents")


class Answer(Record):
    """An answer's text, with the fields of `Model.last`."""

    text: str
    message: Message
    where: Where
    prompt_tokens: int
    reused_tokens: int
    tokens: list[int]
    finish: Literal["stop", "max_tokens", "context"]
    prefill_seconds: float
    decode_seconds: float
    decode_passes: int
    draft_passes: int
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    tokens_per_pass: float | None


@public
def generate(
    bundle: File,
    *,
    prompt: str | list[Any],
    max_tokens: Whole | None = None,
    system: str | None = None,
    thinking: bool = True,
    raw: bool = False,
    temperature: Real | None = None,
    top_k: Whole | None = None,
    top_p: Real | None = None,
    min_p: Real | None = None,
    repetition_penalty: Real | None = None,
    presence_penalty: Real | None = None,
    frequency_penalty: Real | None = None,
    seed: Whole | None = None,
    generation_config: bool = False,
    stop: Names = None,
    json_schema: File | dict[str, Any] | None = None,
    tools: File | list[Any] | None = None,
    tool_choice: str = "auto",
    documents: File | list[Any] | None = None,
    speculate: bool | None = None,
    parse_special: bool = False,
    chat_template_kwargs: str | dict[str, Any] | None = None,
    continue_final_message: bool = False,
    backend: str = "cpu",
    soc: str | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Answer:
    """Return one answer, whose pieces go to `on_text` as they come. For several, use `load`."""
    options = read_options(locals() | {"chat": not raw})
    if raw and system:
        note("Warning: --raw skips the chat template, so the model will not see --system.")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = Conversation.of([{"role": "system", "content": system}, *turns] if system else turns).messages
    with load(bundle, backend, soc) as model:
        return collect(model, model.generate(prompt if raw else messages, **options), on_text)


def read_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for `Model.generate` among `keywords`, checked and with their files read."""
    options = {name: value for name, value in keywords.items() if name in Options.model_fields}
    for name in _JSON_OPTIONS:
        if isinstance(file := options[name], File):
            options[name] = read_json(path(file))
            if options[name] is None:
                raise SparkportError(f"{file} holds only null. Put the {name.replace('_', ' ')} in it.")
    if isinstance(text := options["chat_template_kwargs"], str):
        try:
            options["chat_template_kwargs"] = json.loads(text)
        except (ValueError, RecursionError):
            raise SparkportError("""--chat-template-kwargs is not JSON. Write it as '{"thinking": true}'.""") from None
    Options.of({}, **options)
    return options


def collect(model: LanguageModel, pieces: Iterable[str], on_text: Callable[[str], object] | None) -> Answer:
    text = ""
    for piece in pieces:
        text += piece
        if on_text:
            on_text(piece)
    return Answer(text=text, **{name: getattr(model.last, name) for name in Answer.model_fields if name != "text"})
