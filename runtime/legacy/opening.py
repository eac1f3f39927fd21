"""The first tokens of a sequence, whose huge activations a quantised bundle's ranges leave out.

The usual first token's results are stored. Any other runs here, on the CPU, through the bundle's own weights with
float activations, and so does a token right after it for as long as that one would clip too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.engine.driver import Pass, run_slice
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.legacy.anchors import FILE as ANCHORS
from sparkport.runtime.legacy.anchors import Anchors
from sparkport.runtime.legacy.unrounded import largest_held, run_batch, unrounded_session
from sparkport.runtime.state.extra_inputs import ExtraInputs
from sparkport.runtime.state.slice_state import SliceState

LONGEST = 4
_REMEMBERED = 32


def refused_opening(first: int, *, second: bool) -> str:
    """Return the message with which a package refuses a prompt's first or second token."""
    if second:
        return f"The prompt's second token may clip in this model. Start with one token {first}, and then a line break"
    return f"A prompt must start with token {first}, as the chat template makes it. Add that token"


def stored_entries(bundle: Bundle, part: Slice) -> Tensors:
    """Return the stored first token's K and V in a slice, by stage."""
    ports = bundle.signature(part).ports("cache")
    return {port.stage: bundle.table(part, f"layer{port.layer}.first_{port.tensor}") for port in ports}


@dataclass(frozen=True)
class Opening:
    """A sequence's first tokens.

    `entries` are [heads, tokens, size] for each cache stage, in the checkpoint's basis.
    """

    tokens: int = 0
    entries: Tensors = field(default_factory=dict)
    logits: tuple[Array, ...] = ()


@dataclass(frozen=True)
class _Pass:
    """One token in float. `results` are its cache entries and "logits", and `inputs` has each one's layer's input."""

    results: Tensors
    inputs: Tensors
    clips: bool


class Opener:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._key = bundle, min(bundle.keys.values())
        self._sessions = cache(lambda number: unrounded_session(bundle, bundle.manifest.slices[number], self._key))
        self._whole = lru_cache(_REMEMBERED)(self._compute)

    def __call__(self, tokens: Sequence[int]) -> Opening:
        """Return the opening of `tokens`: those that must not go through the quantised graphs."""
        opening = Opening()
        for count in range(1, min(len(tokens), LONGEST) + 1) if self._bundle.manifest.first_token is not None else ():
            if (longer := self._whole(tuple(tokens[:count]))) is None:
                break
            opening = longer
        return opening

    def _compute(self, tokens: tuple[int, ...]) -> Opening | None:
        """Compute the opening that `tokens` make, or return None if the last one fits the graphs' ranges."""
        bundle, slices, first = self._bundle, self._bundle.manifest.slices, self._bundle.manifest.first_token
        assert first is not None
        if tokens == (first,):
            entries = {stage: values for part in slices for stage, values in stored_entries(bundle, part).items()}
            return Opening(1, entries, (bundle.table(slices[-1], "first_logits"),) if bundle.settings.head else ())
        if len(tokens) == 2 and tokens[0] == first and tokens[1] in self.calibrated_seconds:
            return None
        if not bundle.manifest.whole:
            return None  # it cannot get from a token to its own input
        if bundle.manifest.left_out:  # there are no weights to ask
            seconds = bundle.manifest.second_tokens
            if len(tokens) > 1 and (seconds is None or seconds.allows(tokens[1])):
                return None
            cause = refused_opening(first, second=len(tokens) > 1)
            raise SparkportError(f"{cause}, or use the bundle that this one was cut down from.")
        before = self(tokens[:-1])
        found = self._float_pass(tokens[-1], before)
        if before.tokens and not found.clips:
            return None
        entries = {
            stage: self._anchors.corrected(stage, found.inputs[stage], new) for stage, new in found.results.items()
        }
        logits = entries.pop("logits")
        for stage, earlier in before.entries.items():
            entries[stage] = np.concatenate([earlier, entries[stage]], axis=1)
        return Opening(len(tokens), entries, (*before.logits, logits))

    @cached_property
    def _anchors(self) -> Anchors:
        """The bundle's anchors, or else one made from the stored first token."""
        bundle, first = self._bundle, self._bundle.manifest.first_token
        assert first is not None
        stored = self([first])
        if ANCHORS in bundle.manifest.files:
            return Anchors.read(bundle.path(ANCHORS), [*stored.entries, "logits"])
        exact, found = stored.entries | {"logits": stored.logits[0]}, self._float_pass(first, Opening())
        errors = {stage: (exact[stage] - rounded)[None] for stage, rounded in found.results.items()}
        return Anchors({stage: x[None] for stage, x in found.inputs.items()}, errors)

    def _float_pass(self, token: int, before: Opening) -> _Pass:
        bundle, slices = self._bundle, self._bundle.manifest.slices
        step, clips = Step(bundle, self._key, before.tokens, 1), False
        entries, inputs = Tensors(), Tensors()
        x = bundle.basis(slices[0], "embedding").to_graph(bundle.embed([token]))[None]
        extras = ExtraInputs().put_tokens(bundle, step.start, [token])
        for number, part in enumerate(slices):
            state = SliceState(bundle, part.replace(encodings={}), extras).load(before.entries)
            [outputs] = run_slice([Pass(state, step, x)], partial(run_batch, self._sessions(number)))
            for port in bundle.signature(part).ports("new"):
                entries[port.stage] = bundle.to_checkpoint(state.part, port.stage, outputs[port.name])[0, :, -1:]
                inputs[port.stage] = outputs.get(input_stage(port.layer or 0), x)
            clips = clips or any(np.abs(values).max() > largest_held(part, name) for name, values in outputs.items())
            x = outputs.get("hidden", x)
        inputs["logits"] = [*inputs.values()][-1]
        return _Pass(entries | {"logits": bundle.spec.capped(outputs["logits"][0])}, inputs, clips)

    @cached_property
    def calibrated_seconds(self) -> set[int]:
        """The second token of a chat. Calibration has seen it, so a chat never waits for the CPU."""
        tokenizer, question = self._bundle.tokenizer, {"role": "user", "content": "Hello"}
        if tokenizer is None or tokenizer.chat.template is None:
            return set()
        try:
            opening = tokenizer.encode_chat([question])
        except SparkportError:
            return set()
        return set(opening[1:2]) if opening[0] == self._bundle.manifest.first_token else set()
