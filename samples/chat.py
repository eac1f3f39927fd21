"""A chat loop of one's own over a package's plain config: python chat.py PACKAGE. It needs only onnxruntime-genai.

An app that can use the client in the package should: that one also speculates, and takes turns back.
"""

import argparse
import json
import os
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as the library loads

import onnxruntime_genai as og


class Chat:
    def __init__(self, folder: Path, max_tokens: int) -> None:
        record = json.loads((folder / "sparkport_package.json").read_bytes())
        if record["soc"]:
            import onnxruntime_qnn

            og.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
        self.model = og.Model(str(folder))
        self.tokenizer = og.Tokenizer(self.model)
        self.context, self.max_tokens = record["context"], max_tokens
        self.messages: list[dict[str, str]] = []
        self.cached: list[int] = []  # what genai has run; its own sequence holds padding too

    def answer(self, question: str) -> Iterator[str]:
        messages = [*self.messages, {"role": "user", "content": unicodedata.normalize("NFC", question)}]
        while len(prompt := self.encode(messages)) + self.max_tokens > self.context and len(messages) > 1:
            del messages[:2]
            print("(The oldest turn was dropped to make room.)", file=sys.stderr)
        if len(prompt) >= self.context:
            raise ValueError(f"The question takes {len(prompt)} tokens, and the context has {self.context}.")
        # genai cannot rewind, so it starts again whenever the template has rewritten an earlier turn.
        if not 0 < len(self.cached) < len(prompt) or prompt[: len(self.cached)] != self.cached:
            self.generator, self.cached = og.Generator(self.model, og.GeneratorParams(self.model)), []
        self.generator.append_tokens(prompt[len(self.cached) :])
        stream, tokens = self.tokenizer.create_stream(), []
        while len(tokens) < min(self.max_tokens, self.context - len(prompt)):
            self.generator.generate_next_token()
            tokens.append(int(self.generator.get_next_tokens()[0]))
            if self.generator.is_done():
                break
            yield stream.decode(tokens[-1])
        self.cached = prompt + tokens[:-1]  # the last token was chosen but never run
        said = tokens[:-1] if self.generator.is_done() else tokens
        self.messages = [*messages, {"role": "assistant", "content": self.tokenizer.decode(said) if said else ""}]

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.encode(self.tokenizer.apply_chat_template(json.dumps(messages))).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    chat = Chat(arguments.package, arguments.max_tokens)
    for stream in (sys.stdin, sys.stdout):
        stream.reconfigure(encoding="utf-8")  # a pipe on Windows would have the local code page
    print("Ask a question on each line.", file=sys.stderr)
    for question in filter(None, map(str.strip, sys.stdin)):
        try:
            for piece in chat.answer(question):
                print(piece, end="", flush=True)
            print(flush=True)
        except ValueError as error:
            print(error, file=sys.stderr)


if __name__ == "__main__":
    main()
