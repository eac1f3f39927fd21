"""The sequences that a package is taken through, with the scores that genai gave on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice, pairwise

from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import BackendError
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.validate.gate.record import Check
from sparkport.validate.held_out import held_out_corpus

STEPS = 16
"""The tokens that go through the decode graphs after each prompt."""
QUESTIONS = ("Tell me a story about a lighthouse.", "Now tell it again for a child.")


@dataclass
class Row:
    """The logits after the token at `position`, and what genai's own search chose from them, if it was asked."""

    position: int
    turn: int
    logits: Array
    chosen: int | None = None


@dataclass
class Trial:
    """One of genai's generators, with the tokens that it has run and the logits that it gave."""

    genai: Connection
    stop: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    turn: int = 0

    def __post_init__(self) -> None:
        self.genai.call("make a generator", "begin")

    def prompt(self, tokens: Sequence[int]) -> None:
        self.turn += 1
        self._append(tokens)

    def force(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token in self.stop:  # choosing it would end the generation
                self._append([token])
            else:
                self.genai.call("take a token", "choose", token)
                self._ran([token], self.genai.call("run a token", "logits"))

    def generate(self, most: int) -> int:
        """Generate greedily, as an app does, and return the last token, which genai has not run."""
        for step in range(1, most + 1):
            token, ended = self.genai.call("choose a token", "choose", None)
            self.rows[-1].chosen = token
            if ended != (token in self.stop):
                raise BackendError(f"genai {'stops' if ended else 'goes on'} after token {token}, unlike the bundle.")
            if ended or step == most:
                break
            self._ran([token], self.genai.call("run a token", "logits"))
        return int(token)

    def check_refuses(self, what: str, tokens: Sequence[int], words: str) -> Check:
        """Check that appending `tokens` gives the app an error that says `words`."""
        try:
            self.genai.call("run a prompt", "append", list(tokens))
        except BackendError as error:
            if words in str(error):
                return Check(name="refusals", passed=True, detail=f"genai gives an error for {what}.")
        return Check(name="refusals", passed=False, detail=f"genai gives no clear error for {what}.")

    def _append(self, tokens: Sequence[int]) -> None:
        self._ran(tokens, self.genai.call("run a prompt", "append", list(tokens)))

    def _ran(self, tokens: Sequence[int], logits: Array) -> None:
        self.tokens += tokens
        self.rows.append(Row(len(self.tokens) - 1, self.turn, logits))


def held_out_text(tokenizer: Tokenizer | None, vocab: int, first: int | None, length: int) -> list[int]:
    """Return `length` tokens with an even share of each built-in text, and an opening that any package allows."""
    parts = held_out_corpus([], tokenizer, vocab, length).parts
    tokens = [token for part in parts for token in part[: length // len(parts) + 2] if token != first]
    opening = [] if first is None else [first, *(tokenizer.encode("\n") if tokenizer else ())]
    return list(islice(chain(opening, cycle(tokens)), length))


def follow(trial: Trial, text: Sequence[int], turns: int = 2) -> Trial:
    """Run a known text in several turns, each a prompt and then single tokens."""
    edges = sorted({len(text) * turn // turns for turn in range(turns + 1)})
    for start, stop in pairwise(edges):
        middle = stop - min(STEPS, (stop - start) // 2)
        trial.prompt(text[start:middle])
        trial.force(text[middle:stop])
    return trial


def converse(trial: Trial, tokenizer: Tokenizer | None, text: Sequence[int]) -> Trial:
    """Ask two questions, with greedy answers. `text` fills the context, and is used if there is no chat template."""
    room = max(1, len(text) // 4)
    first, second = text, text[room:]
    if tokenizer and tokenizer.chat.template:
        one, other = ({"role": "user", "content": question} for question in QUESTIONS)
        chat = tokenizer.encode_chat([one, {"role": "assistant", "content": "No."}, other])
        answered = tokenizer.encode_chat([one, {"role": "assistant", "content": "No."}], reply=False)
        if (asked := tokenizer.encode_chat([one]))[0] == text[0]:
            first, second = asked, chat[len(answered) :]
    trial.prompt(first[:room])
    last = trial.generate(min(2 * STEPS, room))
    trial.prompt([last, *second][:room])
    trial.generate(min(STEPS, room))
    return trial
