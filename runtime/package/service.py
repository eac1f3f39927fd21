"""The Python client in a process of its own, since genai and QNN print, and can crash.

This is sparkport's own copy of the client, so that opening a package runs no code from its folder.
"""

import os
from collections.abc import Iterator
from typing import IO, Any

from sparkport.clients.sparkport_client import Client
from sparkport.runtime.backends.worker.service import serve
from sparkport.runtime.bundle.encoding import Array


class Service:
    def __init__(self, _: IO[bytes]) -> None:
        self._steps: Iterator[list[Any]] = iter(())

    def open(self, folder: str) -> None:
        os.chdir(folder)  # on Windows, QNN crashes on a path with letters beyond the code page
        self._client = Client(".")
        self._tail = self._client.request[len(self._client.about["fields"]) :]

    def ready(self) -> None:
        return

    def encode(self, messages: list[Any], tools: list[Any], thinking: bool) -> list[int]:
        return self._client.encode(messages, tools, thinking)[1]

    def answer(self, prompt: list[int], most: int | None, grammar: str | None, options: Any, biases: Any) -> None:
        self._tail[: len(biases)] = biases
        steps = self._client.steps(prompt, most, grammar, **options, biases=len(biases) // 2, logits=1)
        self._steps = ([tokens, self._logits(), self._client.reused_tokens] for tokens in steps)

    def score(self, tokens: list[int], start: int) -> None:
        self._steps = self._scored(tokens, start + 1)

    def step(self) -> list[Any] | None:
        """Return the next pass of what `answer` or `score` began, or None after the last."""
        return next(self._steps, None)

    def _scored(self, tokens: list[int], known: int) -> Iterator[list[Any]]:
        """Give positions and their logits, by having the package say a known text. A stop token ends such an answer."""

        def fill_tail() -> None:
            self._tail[:] = 0
            self._tail[: len(tokens) - known] = tokens[known:][: len(self._tail)]

        while known <= len(tokens):
            fill_tail()
            for said in self._client.steps(tokens[:known], len(tokens) + 1 - known, forced=1, logits=1, temperature=0):
                yield [known - 1, self._logits()]
                if (known := known + len(said)) <= len(tokens):
                    fill_tail()

    def _logits(self) -> Array:
        return self._client.generator.get_output("chosen_from")


if __name__ == "__main__":
    serve(Service)
