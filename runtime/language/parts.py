"""Cut a stream of text into thinking, content and tool calls, and end it at a stop text."""

from collections.abc import Sequence
from typing import NamedTuple

from sparkport.runtime.language.markup import Markup
from sparkport.runtime.language.messages import Message, Tool, ToolCall
from sparkport.runtime.language.tool_calls import Unfinished, read_calls


class Parts(NamedTuple):
    text: str = ""
    """The answer as the model wrote it, markers included."""
    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()


class Splitter:
    """A parser that takes an answer piece by piece, and returns what each piece adds to the answer's parts."""

    def __init__(
        self, markup: Markup, thinking: bool | None = None, tools: Sequence[Tool] = (), stops: Sequence[str] = ()
    ) -> None:
        """Start an answer. `thinking` says whether it starts inside a thought, and None means that it may open one."""
        self._thought, self._stops = markup.thought, stops
        self._forms = markup.calls if tools else ()
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._thinking = thinking if self._thought else False
        self._text, self._read, self._reasoning, self._content = "", 0, "", ""
        self._calls: list[ToolCall] = []
        self._thought_over, self._emitted = False, Parts()
        self.stopped = False
        """Whether a stop text has come. It counts in the content alone, and not in a thought or a call."""

    def __call__(self, piece: str, finish: str | None = None) -> Parts:
        """Read one more piece. `finish` comes with the last piece, and says why the answer ended."""
        self._text += piece
        while not self.stopped and (rest := self._text[self._read :]):
            read = {None: self._read_start, True: self._read_thought, False: self._read_content}[self._thinking]
            if not read(rest, finish):
                break
        # White space at the end is held back where a marker that follows would make it mere layout.
        ended, content = bool(finish or self.stopped), self._content
        if self._calls or self._dropped or (self._forms and not ended):
            content = content.rstrip()
        text = self._text[: self._read] if self._stops else self._text
        before, self._emitted = self._emitted, Parts(text, self._reasoning.strip(), content, self._calls.copy())
        return Parts._make(now[len(old) :] for old, now in zip(before, self._emitted, strict=True))

    @property
    def message(self) -> Message:
        _, reasoning, content, calls = self._emitted
        return Message(
            role="assistant",
            content=content or (None if calls else ""),
            reasoning_content=reasoning or None,
            tool_calls=list(calls),
        )

    @property
    def _dropped(self) -> tuple[str, ...]:
        return self._thought.dropped if self._thought and self._thought_over else ()

    def _read_start(self, rest: str, finish: str | None) -> bool:
        """Read whether a thought opens. Like the other two readers, return False when more text is needed."""
        assert self._thought
        opening, start = self._thought.open.strip(), rest.lstrip()
        if start.startswith(opening):
            self._read += len(rest) - len(start) + len(opening)
        elif opening.startswith(start) and not finish:
            return False
        self._thinking = start.startswith(opening)
        return True

    def _read_thought(self, rest: str, finish: str | None) -> bool:
        assert self._thought
        at, close = _first_marker(rest, [self._thought.close], finish)
        self._reasoning += rest[:at]
        self._read += at + len(close)
        self._thinking, self._thought_over = not close, bool(close)
        return bool(close)

    def _read_content(self, rest: str, finish: str | None) -> bool:
        openings = [opening for form in self._forms for opening in ([form.open] if form.open else "{[")]
        at, marker = _first_marker(rest, [*self._stops, *self._dropped, *openings], finish)
        if self._add_content(rest[:at]) or not marker:
            return bool(marker)
        if marker in self._stops:
            self.stopped = True
        elif marker in self._dropped:
            self._read += len(marker)
        else:
            try:
                self._read_calls(rest, finish)
            except Unfinished:
                return False
        return True

    def _read_calls(self, rest: str, finish: str | None) -> None:
        unfinished, blank = False, not self._content.strip()
        for form in (form for form in self._forms if form.open or blank or self._calls):
            try:
                found = read_calls(rest, form, self._schemas, finish)
            except Unfinished:
                unfinished = True
                continue
            if found:
                self._calls += found[0]
                self._read += found[1]
                self._content = "" if blank else self._content
                return
        if unfinished:
            raise Unfinished
        self._add_content(rest[0])

    def _add_content(self, text: str) -> bool:
        trimmed = not self._content and (self._thought_over or self._calls)
        self._content += text.lstrip() if trimmed else text
        self._read += len(text)
        return bool(text)


def _first_marker(text: str, markers: Sequence[str], finish: str | None) -> tuple[int, str]:
    """Return the first marker and its place, or else no marker and the length of the text that cannot start one."""
    found = [(text.index(marker), marker) for marker in markers if marker in text]
    at, first = min(found, key=lambda pair: pair[0], default=(len(text), ""))
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    for start in () if finish else range(earliest, min(at + 1, len(text))):
        if any(len(text) - start < len(marker) and marker.startswith(text[start:]) for marker in markers):
            return start, ""
    return at, first
