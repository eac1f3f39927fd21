import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparkport import options as o

if TYPE_CHECKING:
    from runtime.model import Model


def generate(
    bundle: o.BundleFolder,
    prompt: Annotated[str | None, Option(help="The question. Without it, an interactive chat.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="By default, until it stops or the context is full.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    thinking: Annotated[bool, Option(help="For a template that can switch thinking off.")] = True,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    temperature: Annotated[float | None, Option(help="Sample at this temperature; by default greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from the k best tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the best tokens that hold this probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    speculate: Annotated[bool, Option(help="Check several guessed tokens in one pass.")] = True,
    backend: o.Backend = "cpu",
    soc: o.Soc = None,
    json: o.Json = False,
) -> None:
    """Generate text, or chat."""
    from runtime.bundle import Bundle
    from runtime.errors import SparkportError
    from runtime.model import Model
    from runtime.progress import note
    from sparkport.backend import backend_for

    if prompt is None and (json or raw):
        raise SparkportError("--json and --raw are for one answer. Pass --prompt too.")
    opened = Bundle(bundle)
    opened.require_whole()
    opened.require_vocabulary()
    history = [{"role": "system", "content": system}] if system else []
    with Model(opened, backend_for(opened, backend, soc)) as model:
        sampling = partial(model.generate, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        ask = partial(sampling, max_tokens=max_tokens, thinking=thinking, chat=not raw, speculate=speculate)
        if prompt is not None:
            _answer(model, ask(prompt if raw else [*history, {"role": "user", "content": prompt}]), json)
            return
        note("Type a message. /reset forgets the chat; /exit or the end of input leaves.")
        start = len(history)
        for line in _lines():
            if line == "/reset":
                del history[start:]
                continue
            turn = {"role": "user", "content": line}
            try:
                pieces = ask([*history, turn])
            except SparkportError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"{error} /reset starts a new chat.")
                continue
            # Templates expect earlier turns without their thinking.
            history += [turn, {"role": "assistant", "content": _answer(model, pieces, False).split("</think>")[-1]}]


def _lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() in ("/exit", "/quit"):
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def _answer(model: "Model", pieces: Iterator[str], json: bool) -> str:
    from runtime.progress import note
    from sparkport.output import as_json

    text = ""
    for piece in pieces:
        text += piece
        if not json:
            print(piece, end="", flush=True)
    last = model.last
    assert last is not None
    prefill, decode = last.prefill_tokens_per_second, last.decode_tokens_per_second
    rates = {
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "tokens_per_pass": last.tokens_per_pass,
    }
    print(as_json({"text": text, **asdict(last), **rates}) if json else "", flush=True)
    if last.finish == "context":
        note(f"Stopped: the context of {model.bundle.settings.context} tokens is full. Build with a larger --context.")
    where = "emulated: not a device's speed" if last.where == "emulated" else last.where
    speeds = (
        f"prefill {last.prompt_tokens - last.reused_tokens} tokens at {prefill:.1f}/s, decode {len(last.tokens)} tokens"
    )
    if decode:
        speeds += f" at {decode:.2f}/s, {last.tokens_per_pass:.2f} a pass"
    note(f"[{speeds}; {where}]")
    return text
