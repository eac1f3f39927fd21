"""A conversation that keeps its turns, for as long as they fit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.reply import Reply
from sparkport.runtime.language.messages import Conversation, Message, Messages
from sparkport.runtime.progress import note


class Chat:
    def __init__(
        self, reply: Callable[[Messages, Options], Reply], prompt: Callable[[Messages, Options], list[int]],
        context: int, system: str | None, options: Options,
    ) -> None:  # fmt: skip
        if not options.chat:
            raise SparkportError("A chat needs the chat template. Use `generate` to continue a raw text.")
        if options.continue_final_message:
            raise SparkportError("A chat answers each message. Use `generate` for continue_final_message.")
        self._reply, self._prompt, self._context, self._options = reply, prompt, context, options
        self._system = Conversation.of([{"role": "system", "content": system}]).messages if system else []
        self.messages: list[Message] = []
        """The turns that the model still sees, after the system message."""
        self.dropped = 0
        """How many turns have been dropped to make room."""

    def say(self, *said: str | Message | Mapping[str, Any]) -> Iterator[str]:
        """Stream the answer to a text, or to messages such as tools' results. Only a finished answer is kept."""
        new = Conversation.of([{"role": "user", "content": m} if isinstance(m, str) else m for m in said]).messages
        messages = self.messages + new
        starts = sorted({0, *(at for at, message in enumerate(messages) if message.role == "user")})
        dropped = next((n for n, at in enumerate(starts) if self._leaves_room(messages[at:])), len(starts) - 1)
        kept = messages[starts[dropped] :]
        return self._answer(self._reply(self._system + kept, self._options), kept, dropped)

    def reset(self) -> None:
        self.messages, self.dropped = [], 0

    def _leaves_room(self, messages: list[Message]) -> bool:
        answer = min(self._options.max_tokens or self._context, self._context // 4)
        return len(self._prompt(self._system + messages, self._options)) + answer <= self._context

    def _answer(self, reply: Reply, kept: list[Message], dropped: int) -> Iterator[str]:
        if dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            note(f"Dropped the oldest {turns} to fit the context of {self._context} tokens.")
        yield from reply.text()
        assert reply.report.message is not None
        # Templates expect earlier turns without their thinking.
        self.messages = [*kept, reply.report.message.replace(reasoning_content=None)]
        self.dropped += dropped
