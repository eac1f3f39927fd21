"""Ask a finished bundle what it would say next all through the built-in answers, and store that for speculation."""

from dataclasses import dataclass, field

from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle, add_to_manifest
from sparkport.runtime.engine.teacher_forcing import forced_blocks
from sparkport.runtime.generate.draft_table import FILE, LONGEST, DraftTable, Followers, likeliest, sample_answers
from sparkport.runtime.language.template import TemplateRefused
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note

# Weights times tokens. It bounds the time that the table adds to a build, whatever the model's size.
_WORK = 3e12
_FEWEST_TOKENS = 512
_WINDOW = 1024
# The share of a place that goes to the token that the text has there, so that its phrases stay whole.
_TEXT_SHARE = 0.2


@dataclass
class _Window:
    """Several chats in a row, which spares padding each short one."""

    tokens: list[int] = field(default_factory=list)
    answers: set[int] = field(default_factory=set)
    """The places of the answers' tokens."""


def add_draft_table(bundle: Bundle, tokens: int | None = None) -> None:
    """Run up to `tokens` through the graphs; the rest of the answers count as they are written.

    By default that is what a quantised bundle can afford. One that gets no table drafts from the answers alone.
    """
    tokens = _affordable(bundle) if tokens is None else tokens
    if not (tokens and bundle.manifest.whole and bundle.settings.draft and bundle.tokenizer):
        return
    note("Making the draft table")
    table = DraftTable()
    windows, unasked = _windows(bundle.tokenizer, min(_WINDOW, bundle.settings.context), tokens)
    for answer in unasked:
        table.learn_text(answer)
    with CpuBackend() as backend:
        for number, start, logits in forced_blocks(bundle, backend, [window.tokens for window in windows]):
            text, answers = windows[number].tokens, windows[number].answers
            for at, row in enumerate(logits, start + 1):
                if at in answers:
                    table.learn(tuple(text[max(0, at - LONGEST) : at]), _blend(likeliest(row), text[at]))
    table.save(bundle.folder / FILE)
    add_to_manifest(bundle.folder, FILE)


def affordable_tokens(weights: int, vocab: int) -> int:
    """Return how many tokens a model of so many weights runs for its table."""
    tokens = min(int(_WORK / weights), vocab // 4)  # a toy's vocabulary has little to learn
    return tokens if tokens >= _FEWEST_TOKENS else 0


def _affordable(bundle: Bundle) -> int:
    weights = sum(weight.elements for part in bundle.manifest.slices for weight in part.quantised_weights.values())
    return affordable_tokens(weights, bundle.spec.vocab) if weights and not bundle.manifest.source.random else 0


def _windows(tokenizer: Tokenizer, size: int, budget: int) -> tuple[list[_Window], list[list[int]]]:
    windows, unasked = list[_Window](), []
    for question, answer in sample_answers(tokenizer):
        try:
            prompt = tokenizer.encode_chat([{"role": "user", "content": question}], thinking=False)
        except TemplateRefused:
            prompt = tokenizer.encode(question + "\n", special=True)
        chat = [*prompt, *answer, *([] if tokenizer.chat.eos is None else [tokenizer.chat.eos])]
        if len(chat) > min(size, budget):
            unasked.append(answer)
            continue
        budget -= len(chat)
        window = next((window for window in windows if len(window.tokens) + len(chat) <= size), None)
        if window is None:
            windows.append(window := _Window())
        window.answers.update(range(len(window.tokens) + len(prompt), len(window.tokens) + len(chat)))
        window.tokens += chat
    return windows, unasked


def _blend(likely: Followers, written: int) -> Followers:
    blended = {token: share * (1 - _TEXT_SHARE) for token, share in likely.items()}
    return blended | {written: blended.get(written, 0) + _TEXT_SHARE}
