"""Stock genai, called as an app calls it, in a process of its own: it and QNN print, and can crash."""

import json
import os
from importlib import import_module
from typing import IO, Any

import numpy as np

from sparkport.runtime.backends.worker.service import serve
from sparkport.runtime.bundle.encoding import Array


class Service:
    def __init__(self, _: IO[bytes]) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._genai = import_module("onnxruntime_genai")
        self._tokenizer: Any = None

    def open(self, folder: str, on_qnn: bool) -> None:
        if on_qnn:
            qnn = import_module("onnxruntime_qnn")
            self._genai.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        os.chdir(folder)  # on Windows, QNN crashes on a path with letters beyond the code page
        self._model = self._genai.Model(".")

    def begin(self) -> None:
        self._generator = self._genai.Generator(self._model, self._genai.GeneratorParams(self._model))

    def append(self, tokens: list[int]) -> Array:
        self._generator.append_tokens(np.array(tokens, np.int32))
        return self.logits()

    def choose(self, forced: int | None) -> list[int]:
        """Return the next token, and whether genai takes it for the end."""
        if forced is not None:
            scores = np.zeros_like(self._generator.get_logits())
            scores[..., forced] = 1
            self._generator.set_logits(scores)
        self._generator.generate_next_token()
        return [int(self._generator.get_next_tokens()[0]), self._generator.is_done()]

    def logits(self) -> Array:
        """Return the latest logits. After `choose`, this runs the token through the decode graphs."""
        return self._generator.get_logits().ravel()

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._opened_tokenizer().encode(text).tolist() for text in texts]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        """Decode each sequence a token at a time, as an app streams."""
        streams = (self._opened_tokenizer().create_stream() for _ in sequences)
        return ["".join(map(stream.decode, tokens)) for stream, tokens in zip(streams, sequences, strict=True)]

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None) -> str:
        offered = {"tools": json.dumps(tools)} if tools else {}
        return str(self._opened_tokenizer().apply_chat_template(json.dumps(messages), **offered))

    def _opened_tokenizer(self) -> Any:
        self._tokenizer = self._tokenizer or self._genai.Tokenizer(self._model)
        return self._tokenizer


if __name__ == "__main__":
    serve(Service)
