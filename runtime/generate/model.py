"""A loaded bundle: logits and generated text."""

import operator
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.chat import Chat
from sparkport.runtime.generate.decoding import Chosen, Decoder, Generation, Task, shared_length
from sparkport.runtime.generate.grammar import Grammars
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.reply import Reply
from sparkport.runtime.generate.sampling import Sampler, Sampling, Score
from sparkport.runtime.generate.turns import Turns
from sparkport.runtime.language.messages import Messages, Objects
from sparkport.runtime.progress import note


class PromptTooLong(SparkportError):
    """It does not fit the bundle's context."""


class Model:
    """Threads may share one: their calls take turns."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self._backend, self._turns = bundle, backend, Turns()
        self._started = Decoder(bundle, backend, self._turns) if backend.interactive else None
        self._latest: Generation | None = None
        self._thread = threading.local()

    @property
    def last(self) -> Generation | None:
        """This thread's latest generation; in a thread that has made none, any thread's."""
        return getattr(self._thread, "latest", self._latest)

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
            with self._turns.alone():
                return forced_logits(self.bundle, self._backend, [tokens])[0]
        return self.require_decoder().logits(tokens, prefill)

    def scores(self, token_ids: Iterable[int], top: int = 0) -> list[Score]:
        """The log-probability of each token after the first, and those of the `top` likeliest in its place."""
        return self.require_decoder().scores(self.checked_prompt(token_ids), top)

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        generation_config: bool = False,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Objects = None,
        tool_choice: str = "auto",
        documents: Objects = None,
        thinking: bool = True,
        chat: bool = True,
        speculate: bool = True,
    ) -> Iterator[str]:
        """Stream the answer to a question or a list of messages; without `chat`, the continuation of a text.

        It is greedy unless it is asked to sample. Whatever the prompt shares with the previous call's prompt and
        answer is not computed again.
        """
        given = {name: value for name, value in locals().items() if name in Options.model_fields}
        return self.reply(prompt, self.options(**given)).text()

    def chat(self, system: str | None = None, **options: Any) -> Chat:
        """A conversation that keeps its turns. It takes the keywords of `generate`."""
        return Chat(self.reply, self.encode_chat, self.bundle.settings.context, system, self.options(**options))

    def options(self, **given: Any) -> Options:
        options = Options.of(self.bundle.manifest.chat.generation, **given)
        for name in self.bundle.require_tokenizer().unread(options.offered_tools, options.documents):
            note(f"Warning: this model's chat template takes no {name}, so the model will not see them.")
        return options

    def reply(self, prompt: str | Messages, options: Options) -> Reply:
        """What `generate` streams, token by token. Anything wrong with the request is refused here."""
        tokenizer = self.bundle.require_tokenizer()
        if not options.chat:
            return self.continuation(tokenizer.encode(prompt, special=True), options)  # type: ignore[arg-type]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tokens, settled = (self.encode_chat(messages, options, reply) for reply in (True, False))
        return self.continuation(tokens, options, shared_length(tokens, settled))

    def encode_chat(self, messages: Messages, options: Options, reply: bool = True) -> list[int]:
        thinking = options.thinking and not options.constrained  # a grammar holds from the first token on
        return self.bundle.require_tokenizer().encode_chat(
            messages, tools=options.offered_tools, documents=options.documents, reply=reply, thinking=thinking
        )

    def continuation(self, prompt: Iterable[int], options: Options, settled: int = 0) -> Reply:
        task = self._task(prompt, options, settled)
        return Reply(self.bundle.require_tokenizer(), options, task, self._run(task))

    def generate_tokens(
        self,
        prompt: Iterable[int],
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        *,
        speculate: bool = True,
    ) -> Iterator[int]:
        """Stream token ids, the stop token included."""
        options = Options.of(None, **dict(sampling or Sampling()), max_tokens=max_tokens, speculate=speculate)
        return (token for token, _ in self._run(self._task(prompt, options, 0)))

    def checked_prompt(self, token_ids: Iterable[int]) -> list[int]:
        if not (tokens := self._checked(token_ids)):
            raise SparkportError("The prompt is empty. Give it some text.")
        try:
            self.bundle.check_fits(len(tokens), "The prompt")
        except SparkportError as error:
            raise PromptTooLong(str(error)) from None
        return tokens

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.bundle.require_tokenizer(), self.bundle.spec.vocab)

    def require_decoder(self) -> Decoder:
        # A route that only takes batches refuses to make one.
        return self._started or Decoder(self.bundle, self._backend, self._turns)

    def close(self) -> None:
        with self._turns.alone():
            self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, prompt: Iterable[int], options: Options, settled: int) -> Task:
        tokens = self.checked_prompt(prompt)
        self._checked(options.logit_bias)
        self.require_decoder()
        pick = Sampler(options, tokens, self.grammars.constraint(options) if options.constrained else None)
        report = Generation(self._backend.device.where, len(tokens))
        return Task(tokens, pick, options.max_tokens, options.speculate, settled, report)

    def _run(self, task: Task) -> Generator[Chosen, None, None]:
        self._latest = self._thread.latest = task.report
        yield from self.require_decoder().run(task)

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            tokens = [operator.index(token) for token in token_ids]
        except TypeError:
            raise SparkportError("Token ids must be a flat sequence of integers.") from None
        vocab = self.bundle.spec.vocab
        if outside := [token for token in tokens if not 0 <= token < vocab]:
            raise SparkportError(f"Token id {outside[0]} is outside 0..{vocab - 1}. Use this model's tokenizer.")
        return tokens
