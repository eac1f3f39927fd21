"""The two buffers that a client gives genai as extra inputs: its request, and each step's reply."""

import onnx_ir as ir

from sparkport.export.genai.stage import HostGraph, Operand
from sparkport.runtime.schema import Record

DEPTH = 15
"""The most guesses that one step can accept."""
REPORT = ("accepted", "earliest", "latest")
"""The int32 buffer `said` holds these, and then the guesses that the step accepted before the token that genai gives.

The sequence can be taken back to any length from `earliest` to `latest`.
"""
SAID = len(REPORT) + DEPTH
TAIL = 600
"""After its named fields, a request has room for the tokens that are `forced`, or for the `biases`."""


class Request(Record):
    """The float64 buffer `request` holds these in order. The sampling options mean what they do in the runtime."""

    temperature: float = 0
    top_k: float = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: float = 0
    turn: float = 0
    """A number that differs from one prompt to the next, which tells a prompt's first chunk from the others."""
    keep: float = 0
    """How many tokens stay before the prompt."""
    stored: float = 0
    """Whether those are taken from the stored opening."""
    answer: float = 0
    """The position of the answer's first token."""
    end: float = 0
    """The length at which the text ends."""
    depth: float = DEPTH
    """How many tokens ahead to guess."""
    choose: float = 1
    """Whether the package chooses the token. If not, genai gets the logits, to choose from under a grammar."""
    logits: float = 0
    """Whether to output `chosen_from`, the logits of each token that the step says."""
    forced: float = 0
    """Whether to force the tokens in the tail as the answer, which is how a known text is scored."""
    biases: float = 0
    """How many pairs of a token and its bias are in the tail."""


REQUEST = len(Request.model_fields) + TAIL


class Fields:
    """The request inside a graph: `fields.whole("keep")` is an int64 scalar."""

    def __init__(self, g: HostGraph) -> None:
        self._g, self._buffer = g, g.input("options", "float64", (REQUEST,))

    def whole(self, name: str) -> ir.Value:
        return self._g.cast(self._field(name), "int64")

    def real(self, name: str) -> ir.Value:
        return self._g.cast(self._field(name), "float32")

    def flag(self, name: str) -> ir.Value:
        return self._g.cast(self._field(name), "bool")

    def tail(self, count: Operand) -> ir.Value:
        return self._g.Slice(self._buffer, [REQUEST - TAIL], self._g.Add(count, [REQUEST - TAIL]))

    def _field(self, name: str) -> ir.Value:
        return self._g.Gather(self._buffer, list(Request.model_fields).index(name))
