"""Cut a stream of text: at stop strings, and into thinking, content and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from sparkport.runtime.language import tool_calls
from sparkport.runtime.language.messages import Message, Tool, ToolCall

THINK, END_THINK = "<think>", "</think>"


class Until:
    """Passes text on up to the first of some markers, holding back what may be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers, self._held = markers, ""
        self.rest: str | None = None
        """From the marker on, once one has come."""

    def __call__(self, text: str, last: bool = False) -> str:
        text = self._held + text
        if found := [text.index(marker) for marker in self._markers if marker in text]:
            self._held, self.rest = "", text[min(found) :]
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker in self._markers))
        end = len(text) if last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]


class Parts(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()


class Splitter:
    """The parts of an assistant's turn, as its text comes. `thinking` says that the prompt opened a thought."""

    def __init__(self, thinking: bool, tools: Sequence[Tool] = ()) -> None:
        self._tools = tools
        self._thought = Until([END_THINK]) if thinking else None
        self._thought_over = False
        self._content: Until | None = None
        self._held = ""
        self._calling = False
        self._whole = Parts()

    def __call__(self, text: str, last: bool = False) -> Parts:
        parts, whole = self._split(text, last), self._whole
        self._whole = Parts(whole.reasoning + parts.reasoning, whole.content + parts.content, parts.calls)
        return parts

    @property
    def message(self) -> Message:
        reasoning, content, calls = self._whole
        return Message(
            role="assistant",
            content=None if calls and not content.strip() else content,
            reasoning_content=reasoning or None,
            tool_calls=list(calls),
        )

    def _split(self, text: str, last: bool) -> Parts:
        if self._thought:
            reasoning = self._thought(text, last)
            if self._thought.rest is None:
                return Parts(reasoning)
            rest, self._thought, self._thought_over = self._thought.rest.removeprefix(END_THINK), None, True
            return self._split(rest, last)._replace(reasoning=reasoning)
        if self._content is None:
            return self._open(self._held + text, last)
        content = ""
        if not self._calling:
            content = self._content(text, last)
            self._calling, text = self._content.rest is not None, self._content.rest or ""
        self._held += text
        if not last:
            return Parts(content=content)
        calls = tool_calls.read_calls(self._held, self._tools)
        return Parts(content=content if calls else content + self._held, calls=calls)

    def _open(self, text: str, last: bool) -> Parts:
        """The first words decide between a thought, a call without tags, and content."""
        self._held, start = "", text.lstrip()
        if start.startswith(THINK) and not self._thought_over:
            self._thought = Until([END_THINK])
            return self._split(start.removeprefix(THINK), last)
        if THINK.startswith(start) and not last:
            self._held = text
            return Parts()
        self._content = Until([tool_calls.OPEN] if self._tools else [])
        self._calling = bool(self._tools) and start.startswith(("{", "["))
        return self._split(start if self._thought_over else text, last)
