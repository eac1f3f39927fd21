"""Answer a prompt."""

from collections.abc import Callable
from typing import Any, Literal

from sparkport import load
from sparkport.api.arguments import Count, File, public
from sparkport.runtime.backends.base import Where
from sparkport.runtime.generate.model import Model
from sparkport.runtime.schema import Record


class Answer(Record):
    """The text, and the fields of `Model.last`."""

    text: str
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
    prompt: str,
    max_tokens: Count | None = None,
    system: str | None = None,
    thinking: bool = True,
    raw: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    speculate: bool = True,
    backend: str = "cpu",
    soc: str | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Answer:
    """One answer, whose pieces go to `on_text` as they come. For several, keep the model that `load` gives."""
    messages = [{"role": "system", "content": system}] if system else []
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "speculate": speculate}
    with load(bundle, backend, soc) as model:
        asked = prompt if raw else [*messages, {"role": "user", "content": prompt}]
        return answer(model, asked, on_text, max_tokens=max_tokens, thinking=thinking, chat=not raw, **sampling)


def answer(model: Model, prompt: Any, on_text: Callable[[str], object] | None, **options: Any) -> Answer:
    text = ""
    for piece in model.generate(prompt, **options):
        text += piece
        if on_text:
            on_text(piece)
    return Answer(text=text, **{name: getattr(model.last, name) for name in Answer.model_fields if name != "text"})
