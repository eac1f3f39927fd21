"""What an 8-bit embedding table costs."""

from collections.abc import Sequence

import numpy as np

from sparkport.export.genai.tables import round_rows
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Embedding
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.validate.gate.genai.trials import held_out_text
from sparkport.validate.metrics import divergence

_TOKENS = 256


class RoundedBundle(Bundle):
    """The bundle as it is with its tables in 8 bits."""

    def rows(self, table: Embedding | None, tokens: Sequence[int] | Array, width: int) -> Array:
        codes, scales = round_rows(super().rows(table, tokens, width))
        return codes * scales


def embedding_kl(bundle: Bundle) -> float:
    """Return the mean KL that 8-bit tables cost on held-out text, on the CPU."""
    length = min(_TOKENS, bundle.settings.context)
    text = held_out_text(bundle.tokenizer, bundle.spec.vocab, bundle.first_token, length)
    with CpuBackend() as cpu:
        [exact], [rounded] = (forced_logits(model, cpu, [text]) for model in (bundle, RoundedBundle(bundle.folder)))
    return float(np.mean([divergence(*rows) for rows in zip(exact, rounded, strict=True)]))
