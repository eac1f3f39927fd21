"""The tokens that are traced, and which graph each goes through."""

from itertools import cycle, islice

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.steps import Step, plan_steps
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.legacy.opening import Opener
from sparkport.validate.held_out import held_out_corpus

TOKENS = 48
_PAST_WINDOW = 16
_DECODED = 4


def every_graph(bundle: Bundle, start: int, count: int) -> list[Step]:
    """Give each context a share of the tokens, shortest first, since a fault may lie in only one graph."""
    contexts, steps = sorted({key.context for key in bundle.keys.values()}), list[Step]()
    for done, context in enumerate(contexts, 1):
        at, stop = start + sum(step.count for step in steps), min(context, start + count * done // len(contexts))
        steps += _each_width(bundle, context, at, stop) if stop > at else []
    return steps


def _each_width(bundle: Bundle, context: int, start: int, stop: int) -> list[Step]:
    """Plan steps through the prefill, draft and decode graphs of one context, in that order."""
    keys, count = {key.role: key for key in bundle.keys.values() if key.context == context}, stop - start
    decoded = min(_DECODED, -(-count // 3)) if "prefill" in keys else count
    drafted = min(bundle.settings.draft or 0, count // 3)
    shares = {"prefill": count - decoded - drafted, "draft": drafted, "decode": decoded}
    steps: list[Step] = []
    for role, key in reversed(keys.items()):
        steps += plan_steps(bundle, start + sum(step.count for step in steps), shares[role], keys=[key])
    return steps


def past_window(bundle: Bundle) -> int:
    """Return how many tokens make a sliding window move."""
    return max(TOKENS, (bundle.spec.window or 0) + _PAST_WINDOW)


def choose_tokens(bundle: Bundle, prompt: str | None, count: int | None, default: int = TOKENS) -> list[int]:
    """Return the prompt's tokens with no chat template, or else held-out text."""
    if prompt is None:
        count = count or min(default, bundle.settings.context)
        text = held_out_corpus((), bundle.tokenizer, bundle.spec.vocab, count).parts[-1]
        first = bundle.first_token
        tokens = list(islice(cycle(text if first is None else [first, *text]), count))
    else:
        tokens = bundle.require_tokenizer().encode(prompt, special=True)
    tokens = tokens[:count]
    if len(tokens) <= Opener(bundle)(tokens).tokens:
        raise SparkportError("There is no token to trace. Give the prompt some text, or raise --tokens.")
    bundle.check_fits(len(tokens), "The prompt")
    return tokens
