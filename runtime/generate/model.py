"""A loaded bundle, whose tokens come from sparkport's own runtime."""

from collections.abc import Generator, Iterable, Sequence

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.generate.decoding import Decoder
from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.generate.sampling import Score
from sparkport.runtime.generate.task import Chosen, Task
from sparkport.runtime.language.tokenizer import Tokenizer


class Model(LanguageModel):
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        name, where = bundle.manifest.source.name, backend.device.where
        # An NPU or its emulator checks a tree of guesses for little more than one token costs. `cpu` pays for each.
        super().__init__(name, bundle.settings.context, bundle.spec.vocab, where, speculates=where != "cpu")
        self.bundle, self._backend = bundle, backend
        self._started = Decoder(bundle, backend, self._lease) if backend.interactive else None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.require_tokenizer()

    def logits(self, token_ids: Iterable[int], prefill: bool = True) -> Array:
        tokens = self._checked(token_ids)
        if not self._backend.interactive and prefill:
            with self._lease.alone():
                return forced_logits(self.bundle, self._backend, [tokens])[0]
        return self.require_decoder().logits(tokens, prefill)

    def scores(self, token_ids: Iterable[int], top: int = 0) -> list[Score]:
        return self.require_decoder().scores(self.checked_prompt(token_ids), top)

    def check_ready(self) -> None:
        self.require_decoder()
        with self._lease.between_steps():
            self._backend.copied_bytes()  # the cheapest call that a worker must answer

    def require_decoder(self) -> Decoder:
        # A route that only takes batches refuses to make one.
        return self._started or Decoder(self.bundle, self._backend, self._lease)

    def close(self) -> None:
        with self._lease.alone():
            self._backend.close()

    @property
    def _stop_tokens(self) -> Sequence[int]:
        return self.bundle.manifest.chat.stop  # a bundle without a tokenizer generates tokens too

    def _tokens(self, task: Task) -> Generator[Chosen, None, None]:
        return self.require_decoder().run(task)
