"""The tokens that are traced, and which graph each goes through."""

from collections.abc import Callable
from itertools import cycle, islice

from runtime.bundle import Bundle
from runtime.errors import SparkportError
from runtime.manifest import Role
from runtime.state import plan_steps
from validate.parity import held_out_corpus

Schedule = Callable[[Bundle, int, int], list[tuple[Role, int, int]]]
"""From a bundle, a first position and a count of tokens to (role, start, count) steps."""

TOKENS = 48
_PAST_WINDOW = 16
_DECODED = 4


def every_graph(bundle: Bundle, start: int, count: int) -> list[tuple[Role, int, int]]:
    """Prefill, then a draft, then decode: a fault may lie in only one of them."""
    widths, stop = bundle.settings.widths, start + count
    if "prefill" not in widths:
        return plan_steps(bundle, start, count, prefill=False)
    decoded = min(_DECODED, -(-count // 3))
    drafted = min(widths.get("draft", 0), count // 3)
    edge, chunk = stop - decoded - drafted, widths["prefill"]
    steps: list[tuple[Role, int, int]] = [("prefill", at, min(chunk, edge - at)) for at in range(start, edge, chunk)]
    if drafted:
        steps.append(("draft", edge, drafted))
    return steps + plan_steps(bundle, stop - decoded, decoded, prefill=False)


def past_window(bundle: Bundle) -> int:
    """Enough tokens for a sliding window to move."""
    return max(TOKENS, (bundle.spec.window or 0) + _PAST_WINDOW)


def choose_tokens(bundle: Bundle, prompt: str | None, count: int | None, default: int = TOKENS) -> list[int]:
    """The prompt as it is, with no chat template, or else held-out text. A fixed first token goes in front."""
    if prompt is None:
        count = count or min(default, bundle.settings.context)
        text = held_out_corpus((), bundle.vocabulary, bundle.spec.vocab, count).parts[-1]
        first = bundle.vocabulary.first_token if bundle.vocabulary else None
        tokens = list(islice(cycle(text if first is None else [first, *text]), count))
    else:
        tokens = bundle.require_vocabulary().encode(prompt, special=True)
    tokens = bundle.with_first_token(tokens)[:count]
    if tokens == bundle.with_first_token([]):
        raise SparkportError("There is no token to trace. Give the prompt some text, or raise --tokens.")
    bundle.check_fits(len(tokens), "The prompt")
    return tokens
