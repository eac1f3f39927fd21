"""A loaded bundle: logits and generated text."""

import operator
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from sparkport.runtime.backends.base import Backend, Where
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array, Encoding
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.drafting import Drafter
from sparkport.runtime.generate.messages import Messages
from sparkport.runtime.generate.sampling import Sampler, Sampling
from sparkport.runtime.generate.session import Session
from sparkport.runtime.generate.teacher_forcing import forced_logits


@dataclass
class Generation:
    """What the latest `generate` did. The seconds are wall-clock time at `where`, first loads included."""

    where: Where
    prompt_tokens: int
    reused_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    finish: Literal["stop", "max_tokens", "context"] | None = None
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


class Model:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self._backend = bundle, backend
        self.last: Generation | None = None
        self._started = Session(bundle, backend.engine(bundle)) if backend.interactive else None
        self._turn = 0

    @property
    def _session(self) -> Session:
        # A route that only takes batches refuses.
        return self._started or Session(self.bundle, self._backend.engine(self.bundle))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Token ids, with whatever the model's tokenizer adds by default, and with no chat template."""
        return self.bundle.require_tokenizer().encode(text, special=add_special_tokens)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Text, without the special tokens."""
        return self.bundle.require_tokenizer().decode(self._checked(token_ids))

    def logits(self, token_ids: Iterable[int], prefill: bool = True) -> Array:
        """float32 [len(token_ids), vocab], from an empty cache."""
        tokens = self._checked(token_ids)
        if not self._backend.interactive and prefill:
            return forced_logits(self.bundle, self._backend, [tokens])[0]
        self._rewind(0)
        return self._session.extend(tokens, "all", prefill)

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        thinking: bool = True,
        chat: bool = True,
        speculate: bool = True,
    ) -> Iterator[str]:
        """Stream the answer to a question or a list of messages; without `chat`, the continuation of a text.

        It is greedy unless `temperature`, `top_k` or `top_p` is given. Whatever the prompt shares with the
        previous call's prompt and answer is not computed again.
        """
        tokenizer = self.bundle.require_tokenizer()
        if temperature is None:
            temperature = float(top_k is not None or top_p is not None)
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        sampling = Sampling.parse({k: v for k, v in options.items() if v is not None}, "Sampling", "Correct it.")
        if isinstance(prompt, str) and not chat:
            tokens = settled = tokenizer.encode(prompt, special=True)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens = tokenizer.encode_chat(messages, thinking=thinking)
            settled = tokenizer.encode_chat(messages, reply=False, thinking=thinking)
        settled_tokens = _shared_length(tokens, settled)
        produced = self.generate_tokens(tokens, max_tokens, sampling, speculate=speculate, settled=settled_tokens)
        decode = tokenizer.stream()
        return (piece for token in produced if token not in tokenizer.chat.stop and (piece := decode(token)))

    def generate_tokens(
        self,
        prompt: Iterable[int],
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        *,
        speculate: bool = True,
        settled: int = 0,
    ) -> Iterator[int]:
        """Stream token ids, the stop token included. The next prompt is expected to repeat the first `settled`."""
        tokens = self._checked(prompt)
        if not tokens:
            raise SparkportError("The prompt is empty. Give it some text.")
        if max_tokens is not None and max_tokens < 1:
            raise SparkportError(f"max_tokens is {max_tokens}. Ask for at least 1.")
        self.bundle.check_fits(len(tokens), "The prompt")
        _ = self._session  # refuse now, and not at the first token
        return self._generate(tokens, max_tokens, Sampler(sampling or Sampling(), Encoding()), speculate, settled)

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(
        self, prompt: list[int], max_tokens: int | None, pick: Sampler, speculate: bool, settled: int
    ) -> Iterator[int]:
        report = self.last = Generation(self._backend.device.where, len(prompt))
        settings, started = self.bundle.settings, time.perf_counter()
        fresh = [pick(self._prefill(prompt, settled, report))]
        report.prefill_seconds = time.perf_counter() - started
        turn, drafter = self._turn, Drafter(prompt)
        while True:
            for token in fresh:
                report.tokens.append(token)
                drafter.add(token)
                if token in self.bundle.manifest.chat.stop:
                    report.finish = "stop"
                elif len(report.tokens) == max_tokens:
                    report.finish = "max_tokens"
                elif len(prompt) + len(report.tokens) >= settings.context:
                    report.finish = "context"
                yield token
                if report.finish:
                    return
            if turn != self._turn:
                raise SparkportError("The model was used again in the middle of a generation. Finish one first.")
            started = time.perf_counter()
            draft = drafter.draft(self._session.room - 1) if speculate else []
            fresh = self._advance(fresh[-1], draft, pick)
            report.decode_seconds += time.perf_counter() - started
            report.draft_passes += bool(draft)
            report.decode_passes += not draft

    def _prefill(self, prompt: list[int], settled: int, report: Generation) -> Array:
        session = self._session
        self._rewind(_shared_length(session.tokens, prompt[:-1]))
        report.reused_tokens = len(session.tokens)
        # A template may rewrite the last turn later, and a window that has moved on cannot be taken back.
        if "sw" in self.bundle.spec.kinds and len(session.tokens) < settled < len(prompt):
            session.extend(prompt[len(session.tokens) : settled], "none")
            session.mark()
        return np.asarray(session.extend(prompt[len(session.tokens) :])[0])

    def _advance(self, token: int, draft: list[int], pick: Sampler) -> list[int]:
        """One pass: the token after `token`, and one more for each guess of the draft that proves right."""
        session, fresh = self._session, []
        for row, guess in zip(session.check([token, *draft]), [*draft, None], strict=True):
            fresh.append(pick(session.logits(row)))
            if fresh[-1] != guess or guess in self.bundle.manifest.chat.stop:
                break
        session.accept(range(len(fresh)))
        return fresh

    def _rewind(self, length: int) -> None:
        self._turn += 1
        self._session.rewind(length)

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            tokens = [operator.index(token) for token in token_ids]
        except TypeError:
            raise SparkportError("Token ids must be a flat sequence of integers.") from None
        vocab = self.bundle.spec.vocab
        if outside := [token for token in tokens if not 0 <= token < vocab]:
            raise SparkportError(f"Token id {outside[0]} is outside 0..{vocab - 1}. Use this model's tokenizer.")
        return tokens


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
