"""An answer as it is made: each token, with the text that it lets out."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.generate.decoding import Chosen, Task
from sparkport.runtime.generate.options import Options
from sparkport.runtime.language import tool_calls
from sparkport.runtime.language.parts import THINK, Parts, Splitter, Until
from sparkport.runtime.language.tokenizer import Tokenizer


class Piece(NamedTuple):
    token: int
    logits: Array
    offset: int
    """Where the token stands in the answer's text."""
    text: str
    parts: Parts


class Reply:
    """Nothing runs until it is iterated over."""

    def __init__(
        self, tokenizer: Tokenizer, options: Options, task: Task, chosen: Generator[Chosen, None, None]
    ) -> None:
        self.prompt, self.report = task.prompt, task.report
        self._tokenizer, self._options, self._chosen = tokenizer, options, chosen

    def __iter__(self) -> Generator[Piece, None, None]:
        tokenizer, options, report = self._tokenizer, self._options, self.report
        decode = tokenizer.stream(() if options.chat else self.prompt, tool_calls.MARKUP if options.tools else ())
        thinking = not options.constrained and tokenizer.decode(self.prompt[-8:]).rstrip().endswith(THINK)
        until, split, offset = Until(options.stop), Splitter(thinking, options.offered_tools), 0
        with closing(self._chosen):
            for token, logits in self._chosen:
                decoded = "" if token in tokenizer.chat.stop else decode(token)
                decoded += decode.flush() if report.finish else ""
                text = until(decoded, last=bool(report.finish))
                if until.rest is not None:
                    report.finish = "stop"
                    self._chosen.close()
                parts = split(text, last=bool(report.finish))
                if report.finish:
                    report.message = split.message
                yield Piece(token, logits, offset, text, parts)
                offset += len(decoded)

    def text(self) -> Iterator[str]:
        return (piece.text for piece in self if piece.text)
