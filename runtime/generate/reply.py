"""An answer as it is made: each token, with the text that it lets out."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.generate.task import Chosen, Task
from sparkport.runtime.language.markup import BARE_JSON, Markup, spelling
from sparkport.runtime.language.parts import Parts, Splitter
from sparkport.runtime.language.tokenizer import Tokenizer

# Enough for the marker with which a template opens a thought.
_TAIL_TOKENS = 12


class Piece(NamedTuple):
    token: int
    logits: Array
    offset: int
    """Where the token stands in the answer's text."""
    parts: Parts


class Reply:
    """An answer that is generated as it is iterated over. `begun` is the text of a message that it continues."""

    def __init__(
        self, tokenizer: Tokenizer, task: Task, chosen: Generator[Chosen, None, None], begun: str | None = None
    ) -> None:
        self.prompt, self.report = task.prompt, task.report
        self._tokenizer, self._options, self._chosen, self._begun = tokenizer, task.options, chosen, begun

    def __iter__(self) -> Generator[Piece, None, None]:
        tokenizer, options, report, offset = self._tokenizer, self._options, self.report, 0
        # A grammar writes its calls as bare JSON, and a stop text could only cut its answer short of being valid.
        stops = () if options.constrained else options.stop
        markup = Markup(calls=(BARE_JSON,)) if options.constrained else tokenizer.dialect
        markup = markup if options.offered_tools else Markup(thought=markup.thought)
        continues = not options.chat or self._begun is not None
        decode = tokenizer.stream(self.prompt if continues else (), spelling(markup) if options.chat else "")
        split = Splitter(markup, self._thinking(markup), options.offered_tools, stops if options.chat else ())
        cut = None if options.chat else Splitter(Markup(), stops=stops)  # a raw text ends wherever a stop text comes
        with closing(self._chosen):
            for token, logits in self._chosen:
                decoded = "" if token in tokenizer.chat.stop else decode(token)
                decoded += decode.flush() if report.finish else ""
                text = cut(decoded, report.finish).text if cut else decoded
                parts = split(text, "stop" if cut and cut.stopped else report.finish)
                if (cut or split).stopped:
                    report.finish = "stop"
                    self._chosen.close()
                if report.finish:
                    report.message = split.message
                yield Piece(token, logits, offset, parts)
                offset += len(decoded)

    def text(self) -> Iterator[str]:
        return (piece.parts.text for piece in self if piece.parts.text)

    def _thinking(self, markup: Markup) -> bool | None:
        """Return whether the prompt leaves a thought open, or None if the answer may open one itself."""
        if markup.thought is None:
            return False
        opening = markup.thought.open.strip()
        if self._begun:
            return self._begun.rfind(opening) > self._begun.rfind(markup.thought.close)
        return self._tokenizer.decode(self.prompt[-_TAIL_TOKENS:], opening).rstrip().endswith(opening) or None
