import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparkport import SparkportError, load
from sparkport.commands import options as o
from sparkport.commands.app import call, command
from sparkport.commands.output import show
from sparkport.runtime.progress import note

if TYPE_CHECKING:
    from sparkport.api.generating import Answer


@command("generate", "Run", "backend soc")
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
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Generate text, or chat."""
    given = dict(locals())
    if prompt is not None:
        _conclude(call("generate", given | {"on_text": None if json else _write}), json)
        return
    if json or raw:
        raise SparkportError("--json and --raw are for one answer. Pass --prompt too.")
    from sparkport.api.generating import answer

    history = [{"role": "system", "content": system}] if system else []
    options = {
        name: given[name] for name in ("max_tokens", "thinking", "temperature", "top_k", "top_p", "seed", "speculate")
    }
    with load(bundle, **flags) as model:
        model.bundle.require_tokenizer()
        note("Type a message. /reset forgets the chat; /exit or the end of input leaves.")
        for line in _lines():
            if line == "/reset":
                del history[bool(system) :]
                continue
            turn = {"role": "user", "content": line}
            try:
                said = answer(model, [*history, turn], _write, **options)
            except SparkportError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"{error} /reset starts a new chat.")
                continue
            _conclude(said, json)
            # Templates expect earlier turns without their thinking.
            history += [turn, {"role": "assistant", "content": said.text.split("</think>")[-1]}]


def _lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() in ("/exit", "/quit"):
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def _write(piece: str) -> None:
    print(piece, end="", flush=True)


def _conclude(said: "Answer", json: bool) -> None:
    show(said, [], json)
    if said.finish == "context":
        held = said.prompt_tokens + len(said.tokens)
        note(f"Stopped: the context of {held} tokens is full. Build with a larger --context.")
    where = "emulated: not a device's speed" if said.where == "emulated" else said.where
    speeds = f"prefill {said.prompt_tokens - said.reused_tokens} tokens at {said.prefill_tokens_per_second:.1f}/s"
    speeds += f", decode {len(said.tokens)} tokens"
    if said.decode_tokens_per_second:
        speeds += f" at {said.decode_tokens_per_second:.2f}/s, {said.tokens_per_pass:.2f} a pass"
    note(f"[{speeds}; {where}]")
