"""Turn questions into answers, over any source of tokens: a bundle in our own runtime, or a package in genai."""

import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from sparkport.runtime.backends.base import Where
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.chat import Chat
from sparkport.runtime.generate.grammar import Grammars
from sparkport.runtime.generate.lease import Lease
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.prefixes import shared_length
from sparkport.runtime.generate.reply import Reply
from sparkport.runtime.generate.sampling import Sampler, Sampling, Score
from sparkport.runtime.generate.task import Chosen, Generation, Task
from sparkport.runtime.language.messages import Conversation, Messages, Objects
from sparkport.runtime.language.prompt import chat_prompt
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note


class PromptTooLong(SparkportError):
    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"The prompt has {tokens} tokens, but the bundle's context is {context}. "
            "Shorten it, or build with a larger --context."
        )
        self.context = context


class LanguageModel(ABC):
    """A model that generates text. Threads may share one, and their calls then run one at a time."""

    def __init__(self, name: str, context: int, vocab: int, where: Where, speculates: bool) -> None:
        self.name, self.context, self.vocab, self._where, self._speculates = name, context, vocab, where, speculates
        self._lease, self._thread = Lease(), threading.local()
        self._latest: Generation | None = None

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def logits(self, token_ids: Iterable[int], prefill: bool = True) -> Array:
        """Return float32 logits [len(token_ids), vocab], from an empty cache."""

    @abstractmethod
    def scores(self, token_ids: Iterable[int], top: int = 0) -> list[Score]:
        """Return the log-probability of each token after the first, and those of the `top` likeliest in its place."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _tokens(self, task: Task) -> Generator[Chosen, None, None]:
        """Yield the answer's tokens and keep the task's report, whose `finish` is set before the last one."""

    def check_ready(self) -> None:
        """Raise the error that generating would, if the back end has died or cannot generate."""
        return

    @property
    def last(self) -> Generation | None:
        """The report of this thread's latest answer, or of any thread's if this one has made none."""
        return getattr(self._thread, "latest", self._latest)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return token ids, with whatever the model's tokenizer adds by default, and with no chat template."""
        return self.tokenizer.encode(text, special=add_special_tokens)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Return the text, without the special tokens."""
        return self.tokenizer.decode(self._checked(token_ids))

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
        speculate: bool | None = None,
        parse_special: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Iterator[str]:
        """Stream the answer to a question or a list of messages; without `chat`, the continuation of a text.

        It is greedy unless it is asked to sample. Whatever the prompt shares with a recent call's prompt and
        answer is not computed again.
        """
        keywords = {name: value for name, value in locals().items() if name in Options.model_fields}
        return self.reply(prompt, self.options(**keywords)).text()

    def chat(self, system: str | None = None, **options: Any) -> Chat:
        """Start a conversation that keeps its turns. It takes the keywords of `generate`."""
        return Chat(self.reply, self.encode_chat, self.context, system, self.options(**options))

    def options(self, **keywords: Any) -> Options:
        options = Options.of(self.tokenizer.chat.generation, **keywords)
        for name in self.tokenizer.unread(options.offered_tools, options.documents):
            note(f"Warning: this model's chat template takes no {name}, so the model will not see them.")
        return options

    def reply(self, prompt: str | Messages, options: Options) -> Reply:
        """Return what `generate` streams, token by token. Anything wrong with the request is refused here."""
        if not options.chat:
            return self.continuation(self.tokenize(prompt), options)  # type: ignore[arg-type]
        chat = Conversation.of([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        tokens = self.checked_prompt(self.encode_chat(chat.messages, options))
        settled = shared_length(tokens, self.encode_chat(chat.messages, options, reply=False))
        begun = chat.messages[-1].content if options.continue_final_message else None
        return self.continuation(tokens, options, settled, begun)

    def encode_chat(self, messages: Messages, options: Options, reply: bool = True) -> list[int]:
        variables = {"add_generation_prompt": reply, "enable_thinking": options.thinking} | options.chat_template_kwargs
        if options.constrained:  # a grammar holds from the first token on
            variables["enable_thinking"] = False
        return chat_prompt(
            self.tokenizer,
            Conversation.of(messages, options.offered_tools, options.documents),
            variables,
            parse_special=options.parse_special,
            continue_final_message=options.continue_final_message,
        )

    def continuation(
        self, prompt: Iterable[int], options: Options, settled: int = 0, begun: str | None = None
    ) -> Reply:
        task = self._task(prompt, options, settled)
        return Reply(self.tokenizer, task, self._run(task), begun)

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
        if len(tokens) > self.context:
            raise PromptTooLong(len(tokens), self.context)
        return tokens

    @property
    def _stop_tokens(self) -> Sequence[int]:
        return self.tokenizer.chat.stop

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocab)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, prompt: Iterable[int], options: Options, settled: int) -> Task:
        tokens = self.checked_prompt(prompt)
        self._checked(options.logit_bias)
        self.check_ready()
        pick = Sampler(options, tokens, self.grammars.constraint(options) if options.constrained else None)
        speculate = self._speculates if options.speculate is None else options.speculate
        report = Generation(self._where, len(tokens))
        return Task(tokens, options, pick, speculate, self._stop_tokens, self.context, settled, report)

    def _run(self, task: Task) -> Generator[Chosen, None, None]:
        self._latest = self._thread.latest = task.report
        yield from self._tokens(task)

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            tokens = [operator.index(token) for token in token_ids]
        except TypeError:
            raise SparkportError("Token ids must be a flat sequence of integers.") from None
        if outside := [token for token in tokens if not 0 <= token < self.vocab]:
            raise SparkportError(f"Token id {outside[0]} is outside 0..{self.vocab - 1}. Use this model's tokenizer.")
        return tokens
