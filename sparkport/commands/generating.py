import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparkport import SparkportError, api, load
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show
from sparkport.runtime.progress import note
from sparkport.runtime.terminal import printable

if TYPE_CHECKING:
    from sparkport.api.generating import Answer
    from sparkport.runtime.generate.chat import Chat
    from sparkport.runtime.generate.language_model import LanguageModel

_HELP = """/help   show this
/reset  forget the chat
/exit   leave, as the end of input does
Start a message with // to send one that starts with /."""


def _sampling(help: str) -> Any:
    return Option(help=help, rich_help_panel="Sampling")


@command("generate")
def generate(
    bundle: o.BundleOrPackage,
    prompt: Annotated[str | None, Option(help="The question. Without it, an interactive chat.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens of an answer; by default until the context is full.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    thinking: Annotated[bool, Option(help="Let the model think first, if its chat template has that switch.")] = True,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text.")] = None,
    json_schema: Annotated[Path | None, Option(help="A file with the JSON schema that the answer must fit.")] = None,
    tools: Annotated[Path | None, Option(help="A JSON file with a list of tools, in OpenAI's form.")] = None,
    tool_choice: Annotated[str, Option(help="auto, none, required, or the name of the tool to call.")] = "auto",
    documents: Annotated[Path | None, Option(help="A JSON file with a list of documents for the template.")] = None,
    temperature: Annotated[float | None, _sampling("Sample at this temperature; by default greedy.")] = None,
    top_k: Annotated[int | None, _sampling("Sample from the k best tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Sample from the best tokens that hold this probability.")] = None,
    min_p: Annotated[
        float | None, _sampling("Sample from tokens with at least this share of the best one's probability.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, _sampling("Above 1, discourage any token that is already in the text.")
    ] = None,
    presence_penalty: Annotated[
        float | None, _sampling("Subtract this from the logit of any token that is already in the answer.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _sampling("Subtract this from a token's logit for each time that it is in the answer.")
    ] = None,
    seed: Annotated[int | None, _sampling("Make sampling repeatable.")] = None,
    generation_config: Annotated[bool, _sampling("Take the defaults from the model's generation_config.json.")] = False,
    speculate: Annotated[
        bool | None, Option(help="Guess tokens ahead and check them in one pass. Off by default on cpu.")
    ] = None,
    parse_special: o.ParseSpecial = False,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Further variables for the chat template.")
    ] = None,
    backend: o.Backend = "cpu", soc: o.Soc = None, json: o.Json = False,
) -> None:  # fmt: skip
    """Generate text, or chat."""
    ask = partial(
        api.generate, bundle, max_tokens=max_tokens, system=system, thinking=thinking, raw=raw, stop=stop,
        json_schema=json_schema, tools=tools, tool_choice=tool_choice, documents=documents, temperature=temperature,
        top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty, presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty, seed=seed, generation_config=generation_config, speculate=speculate,
        parse_special=parse_special, chat_template_kwargs=chat_template_kwargs, backend=backend, soc=soc,
    )  # fmt: skip
    if prompt is not None:
        _conclude(ask(prompt=prompt, on_text=None if json else _write), json)
        return
    if json or raw:
        raise SparkportError("--json and --raw are for one answer. Pass --prompt too.")
    from sparkport.api.generating import read_options

    options = read_options(ask.keywords)
    with load(bundle, backend, soc) as model:
        _converse(model, model.chat(system, **options))


def _converse(model: "LanguageModel", chat: "Chat") -> None:
    from sparkport.api.generating import collect

    note("Type a message, or /help.")
    said = list[dict[str, Any]]()
    for line in _lines():
        if line == "/reset":
            chat.reset()
            said.clear()
            continue
        calls = (chat.messages and chat.messages[-1].tool_calls) or []
        speaker = {"role": "tool", "tool_call_id": calls[len(said)].id} if calls else {"role": "user"}
        said.append(speaker | {"content": line[1:] if line.startswith("//") else line})
        if len(said) < len(calls):
            continue
        try:
            answer = collect(model, chat.say(*said), _write)
        except SparkportError as error:
            if not sys.stdin.isatty():
                raise
            note(f"{error} /reset starts a new chat.")
            continue
        finally:
            said.clear()
        _conclude(answer, json=False)
        if asked := answer.message.tool_calls:
            note(f"Type the result of each call on a line of its own: {', '.join(c.function.name for c in asked)}.")


def _lines() -> Iterator[str]:
    """Yield each message and each /reset, and carry out the other commands."""
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        typed = sys.stdin.readline()
        line = typed.lstrip("\ufeff").strip()
        if not typed or line in ("/exit", "/quit"):
            return
        if line.startswith("/") and line[1:].isalpha() and line != "/reset":
            note(_HELP if line == "/help" else f"There is no command {line}. Type /help.")
        elif line:
            yield line


def _write(piece: str) -> None:
    print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)


def _conclude(said: "Answer", json: bool) -> None:
    show(said, [], json)
    if said.finish == "context":
        held = said.prompt_tokens + len(said.tokens)
        note(f"Stopped: the context of {held} tokens is full. Build with a larger --context.")
    where = "emulated: not a device's speed" if said.where == "emulated" else said.where
    speeds = (
        f"prefill {said.prompt_tokens - said.reused_tokens} tokens at {said.prefill_tokens_per_second:.1f} tokens/s"
    )
    speeds += f", decode {len(said.tokens)} tokens"
    if said.decode_tokens_per_second:
        speeds += f" at {said.decode_tokens_per_second:.2f} tokens/s, {said.tokens_per_pass:.2f} tokens a pass"
    note(f"[{speeds}; {where}]")
