"""The model object for a package."""

import secrets
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sparkport.runtime.backends.base import Device
from sparkport.runtime.backends.worker.connection import Connection
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import child_environment
from sparkport.runtime.generate.grammar import lark
from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.sampling import Sampling, Score, score
from sparkport.runtime.generate.task import Chosen, Task
from sparkport.runtime.language.messages import Conversation, Messages
from sparkport.runtime.language.tokenizer import Tokenizer

MOST_BIASES = 300


class PackageModel(LanguageModel):
    def __init__(self, package: Bundle, folder: Path, device: Device) -> None:
        """Run `folder`, which is the package's own or a copy with other slices."""
        if find_spec("onnxruntime_genai") is None:
            raise SparkportError("A package runs in onnxruntime-genai. Run `pip install 'sparkport[genai]'`.")
        name, context = package.manifest.source.name, package.settings.context
        super().__init__(name, context, package.spec.vocab, device.where, speculates=True)
        self.bundle, self.device = package, device
        self._running: Task | None = None
        command = [sys.executable, "-P", "-m", "sparkport.runtime.package.service"]
        self._genai = Connection(command, child_environment(), "genai")
        self._genai.call("load the package", "open", folder)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.require_tokenizer()

    def encode_chat(self, messages: Messages, options: Options, reply: bool = True) -> list[int]:
        """Have the client write the prompt as it does in an app, unless the options ask for what it does not offer."""
        tokens = super().encode_chat(messages, options, reply)
        further = options.documents, options.chat_template_kwargs, options.parse_special, options.continue_final_message
        if any(further) or not reply or self.tokenizer.template() is None:
            return tokens
        turns = [message.for_template() for message in Conversation.of(messages).messages]
        with self._lease.between_steps():
            thinking = options.thinking and not options.constrained
            return self._genai.call("write the prompt", "encode", turns, options.offered_tools, thinking)

    def logits(self, token_ids: Iterable[int], prefill: bool = True) -> Array:
        if not (tokens := self._checked(token_ids)):
            return np.empty((0, self.vocab), np.float32)
        return np.concatenate([rows for _, rows in self.blocks(tokens)])

    def scores(self, token_ids: Iterable[int], top: int = 0) -> list[Score]:
        tokens = self.checked_prompt(token_ids)
        blocks = (zip(rows, tokens[at + 1 :], strict=False) for at, rows in self.blocks(tokens))
        return [score(row, token, top) for block in blocks for row, token in block]

    def blocks(self, tokens: Sequence[int], start: int = 0) -> Iterator[tuple[int, Array]]:
        """Give the logits from position `start` on, a pass at a time. What comes before it runs as a prompt."""
        with self._lease.alone():
            self._running = None
            self._genai.call("take the text", "score", self.checked_prompt(tokens), start)
            while block := self._genai.call("score the text", "step"):
                yield block

    def check_ready(self) -> None:
        with self._lease.between_steps():
            self._genai.call("answer", "ready")

    def close(self) -> None:
        with self._lease.alone():
            self._genai.close()

    @property
    def _stop_tokens(self) -> Sequence[int]:
        return self.bundle.manifest.chat.stop

    def _task(self, prompt: Iterable[int], options: Options, settled: int) -> Task:
        if len(options.logit_bias) > MOST_BIASES:
            raise SparkportError(f"A package takes a logit_bias for at most {MOST_BIASES} tokens. Give fewer.")
        seed = secrets.randbits(31) if options.seed is None else options.seed % 2**40
        return super()._task(prompt, options.replace(seed=seed), settled)

    def _tokens(self, task: Task) -> Generator[Chosen, None, None]:
        report = task.report
        try:
            while not report.finish:
                with self._lease.step(task):
                    started = time.perf_counter()
                    if self._running is not task:
                        self._begin(task)
                    tokens, logits, reused = self._genai.call("generate", "step")
                seconds, drafts = time.perf_counter() - started, bool(self.bundle.settings.draft)
                if report.tokens:
                    report.decode_seconds += seconds
                    report.draft_passes += drafts
                    report.decode_passes += not drafts
                else:
                    report.prefill_seconds, report.reused_tokens = seconds, reused
                for token, row in zip(tokens, logits, strict=True):
                    report.tokens.append(token)
                    if finish := task.finish(token, len(report.tokens)):
                        report.finish = finish
                        self._lease.end(task)  # nothing obliges the caller to ask for more
                    yield token, row
        finally:
            self._lease.end(task)

    def _begin(self, task: Task) -> None:
        """Start the answer, or go on with it after another call came between."""
        options, made = task.options, task.report.tokens
        grammar = lark(options) if options.constrained else None
        replayed = list(made) if grammar else []  # genai's grammar starts afresh, so it has to say those tokens again
        text = [*task.prompt, *made[len(replayed) :]]
        most = options.max_tokens and options.max_tokens - len(text) + len(task.prompt)
        fields = options.model_dump(include=Sampling.model_fields.keys() - {"logit_bias"})
        fields |= {"answer": len(task.prompt)} | ({} if task.speculate else {"depth": 0})
        biases = [number for pair in options.logit_bias.items() for number in pair]
        self._running = task
        self._genai.call("take the prompt", "answer", text, most, grammar, fields, biases)
        if any(self._genai.call("generate", "step")[0] != [token] for token in replayed):
            raise SparkportError("Another call to the model interrupted this answer, which cannot resume. Ask again.")
