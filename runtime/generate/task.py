"""What a model is asked to do for one answer, and its report of what it did."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from sparkport.runtime.backends.base import Where
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.sampling import Sampler
from sparkport.runtime.language.messages import Message

Finish = Literal["stop", "max_tokens", "context"]
Chosen = tuple[int, Array]
"""A token, and the logits that it was chosen from."""


@dataclass
class Generation:
    """The report of one `generate`. The seconds are wall-clock time at `where`, first loads included."""

    where: Where
    prompt_tokens: int
    reused_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    finish: Finish | None = None
    message: Message | None = None
    """The finished text as an assistant's turn, with its thinking and its tool calls apart."""
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_passes: int = 0
    draft_passes: int = 0

    @property
    def prefill_tokens_per_second(self) -> float | None:
        return (self.prompt_tokens - self.reused_tokens) / self.prefill_seconds if self.prefill_seconds else None

    @property
    def decode_tokens_per_second(self) -> float | None:
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else None

    @property
    def tokens_per_pass(self) -> float | None:
        passes = self.decode_passes + self.draft_passes
        return (len(self.tokens) - 1) / passes if passes else None


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    options: Options
    pick: Sampler
    speculate: bool
    stop_tokens: Collection[int]
    context: int
    settled: int
    """How many of the prompt's tokens the next prompt is expected to repeat."""
    report: Generation

    def finish(self, token: int, made: int) -> Finish | None:
        """Return why the answer ends with `token`, which brings it to `made` tokens, or None if it goes on."""
        if token in self.stop_tokens or self.pick.complete:
            return "stop"
        if made == self.options.max_tokens:
            return "max_tokens"
        return "context" if len(self.prompt) + made >= self.context else None
