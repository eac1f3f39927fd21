"""The first tokens of a sequence, whose huge activations a quantised bundle's ranges leave out.

The usual first token's results are stored. Any other runs here, on the CPU, through the bundle's own weights with
float activations, and so does a token right after it for as long as that one would clip too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache

import numpy as np

from sparkport.runtime.backends.cpu.session import run_session
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.bundle.signature import input_stage
from sparkport.runtime.engine.carried import Carried
from sparkport.runtime.engine.state import SliceState, stored_entries
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.unrounded import largest_held, unrounded_session
from sparkport.runtime.errors import SparkportError

LONGEST = 4
_REMEMBERED = 32


def refused_opening(first: int, *, second: bool) -> str:
    """What a package says, which has no weights to run in float."""
    if second:
        return f"The token after the opening {first} may clip there. Have one {first} only, and a line break after it"
    return f"A prompt must start with token {first}, as the chat template makes it. Put that in front"


@dataclass(frozen=True)
class Opening:
    """`entries` are [heads, tokens, size] for each cache stage, in the checkpoint's basis."""

    tokens: int = 0
    entries: Tensors = field(default_factory=dict)
    logits: tuple[Array, ...] = ()


@dataclass(frozen=True)
class _Pass:
    """One token in float. `inputs` has, for each cache stage, the input of its layer."""

    entries: Tensors
    inputs: Tensors
    logits: Array
    clips: bool


class Opener:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._key = bundle, min(bundle.keys.values())
        self._sessions = cache(lambda number: unrounded_session(bundle, bundle.manifest.slices[number], self._key))
        self._whole = lru_cache(_REMEMBERED)(self._compute)

    def __call__(self, tokens: Sequence[int]) -> Opening:
        """As many of `tokens` as must not go through the quantised graphs."""
        opening = Opening()
        for count in range(1, min(len(tokens), LONGEST) + 1) if self._bundle.manifest.first_token is not None else ():
            if (longer := self._whole(tuple(tokens[:count]))) is None:
                break
            opening = longer
        return opening

    def _compute(self, tokens: tuple[int, ...]) -> Opening | None:
        """None if the last token fits the graphs' ranges."""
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
        # Such tokens all point the same way, in which rounded weights err most. The stored one shows by how much.
        usual, stored = self._usual, self([first])
        entries, share = Tensors(), 0.0
        for stage, new in found.entries.items():
            x, y = found.inputs[stage], usual.inputs[stage]
            share = max(0.0, float(np.vdot(x, y) / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-30)))
            new = new + np.float32(share) * (stored.entries[stage] - usual.entries[stage])
            entries[stage] = np.concatenate([before.entries.get(stage, new[:, :0]), new], axis=1)
        logits = found.logits + np.float32(share) * (stored.logits[0] - usual.logits)
        return Opening(len(tokens), entries, (*before.logits, logits))

    @cached_property
    def _usual(self) -> _Pass:
        assert self._bundle.manifest.first_token is not None
        return self._float_pass(self._bundle.manifest.first_token, Opening())

    def _float_pass(self, token: int, before: Opening) -> _Pass:
        bundle, slices = self._bundle, self._bundle.manifest.slices
        step, clips = Step(bundle, self._key, before.tokens, 1), False
        entries, inputs = Tensors(), Tensors()
        x = bundle.basis(slices[0], "embedding").to_graph(bundle.embed([token]))[None]
        carried = Carried().put_tokens(bundle, step.start, [token])
        for number, part in enumerate(slices):
            state = SliceState(bundle, part.replace(encodings={}), before.entries, carried)
            outputs = run_session(self._sessions(number), state.feeds(step, x))
            state.lend(step, outputs, 1)
            for name, port in part.graphs["decode"].outputs.items():
                if name.startswith(("k_", "v_")):
                    entries[port.stage] = bundle.to_checkpoint(state.part, port.stage, outputs[name])[0, :, -1:]
                    inputs[port.stage] = outputs.get(input_stage(part.layer_range[int(name.rpartition("_")[2])]), x)
            clips = clips or any(np.abs(values).max() > largest_held(part, name) for name, values in outputs.items())
            x = outputs.get("hidden", x)
        return _Pass(entries, inputs, bundle.capped(outputs["logits"][0]), clips)

    @cached_property
    def calibrated_seconds(self) -> set[int]:
        """How a chat goes on. Calibration has seen that, so a chat never waits for the CPU."""
        tokenizer, question = self._bundle.tokenizer, {"role": "user", "content": "Hello"}
        if tokenizer is None or tokenizer.chat.template is None:
            return set()
        try:
            opening = tokenizer.encode_chat([question])
        except SparkportError:
            return set()
        return set(opening[1:2]) if opening[0] == self._bundle.manifest.first_token else set()
