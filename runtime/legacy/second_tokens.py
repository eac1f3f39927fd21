"""Which tokens may follow the first. The bundle runs one that would clip there in float; a package must refuse it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, islice

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, SecondTokens
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.engine.driver import Pass, run_slice
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.draft_table import sample_answers
from sparkport.runtime.legacy.opening import Opener, stored_entries
from sparkport.runtime.legacy.unrounded import largest_held, run_batch, unrounded_session
from sparkport.runtime.progress import track
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.slice_state import SliceState

# Weights times tokens, which bounds the time. A whole vocabulary would take hours for a model of billions.
_WORK = 5e11
_FEWEST_TOKENS = _MOST_PASSES = 512


def second_tokens(bundle: Bundle) -> SecondTokens | None:
    """Find the tokens that clip in second place. If an ordinary one does, the untried ones are refused too."""
    if (first := bundle.manifest.first_token) is None:
        return None
    key = max(key for key in bundle.keys.values() if key.context == min(bundle.keys.values()).context)
    weights = sum(weight.elements for part in bundle.manifest.slices for weight in part.quantised_weights.values())
    count = min(max(_FEWEST_TOKENS, int(_WORK / weights)), _MOST_PASSES * key.tokens)
    controls = {first, *bundle.manifest.chat.stop}
    candidates = dict.fromkeys(chain(sorted(controls), _likeliest(bundle), range(bundle.spec.vocab)))
    tried = list(islice((token for token in candidates if token < bundle.spec.vocab), count))
    clipping = _clipping(bundle, key, tried) - Opener(bundle).calibrated_seconds
    strict = len(tried) < bundle.spec.vocab and not clipping <= controls
    only = tuple(sorted(set(tried) - clipping)) if strict else None
    return SecondTokens(tried=len(tried), clipping=tuple(sorted(clipping)), only=only)


def _likeliest(bundle: Bundle) -> Iterator[int]:
    """Yield the likeliest second tokens: a line break, the chats' own openings, and the commonest tokens of answers."""
    if (tokenizer := bundle.tokenizer) is None:
        return
    yield from tokenizer.encode("\n")
    for roles in (["user"], ["system", "user"]):
        with suppress(SparkportError):  # there may be no template, or no system role in it
            yield from tokenizer.encode_chat([{"role": role, "content": "Hello"} for role in roles])
    texts = (token for _, answer in sample_answers(tokenizer) for token in answer)
    yield from (token for token, _ in Counter(texts).most_common())


def _clipping(bundle: Bundle, key: GraphKey, tokens: Sequence[int]) -> set[int]:
    """Return the tokens that clip. A pass takes many at once, as a tree in which each follows the first token."""
    slices, clipping = [part for part in bundle.manifest.slices if part.layer_range], set[int]()
    batches = [tokens[at : at + key.tokens] for at in range(0, len(tokens), key.tokens)]
    hidden = [bundle.basis(slices[0], "embedding").to_graph(bundle.embed(batch))[None] for batch in batches]
    extras = [ExtraInputs().put_tokens(bundle, 1, batch) for batch in batches]
    for part in track(slices, "Trying second tokens"):
        session = unrounded_session(bundle, part, key)
        for i, batch in enumerate(batches):
            step = Step(bundle, key, 1, len(batch), [-1] * len(batch))
            state = SliceState(bundle, part.replace(encodings={}), extras[i]).load(stored_entries(bundle, part))
            [outputs] = run_slice([Pass(state, step, hidden[i])], partial(run_batch, session))
            hidden[i] = outputs["hidden"][:, : len(batch)] if "hidden" in outputs else hidden[i]
            for name, values in outputs.items():
                if values.ndim == 3:  # a row a token: the stream and the MLP, where huge activations arise
                    most = largest_held(part, input_stage(part.layers[1]) if name == "hidden" else name)
                    clipping.update(compress(batch, np.abs(values[0]).max(1) > most))
    return clipping
