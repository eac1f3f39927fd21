"""The logits of a fixed prompt, here and again in a fresh process: this module, run as a program."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.files import child_environment
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.validate.gate.record import Check
from sparkport.validate.gate.untouched import digest
from sparkport.validate.schedules import onwards

_TEXT = "The quick brown fox jumps over the lazy dog, and 12 + 30 = 42."
_TOKENS = 16
_DECODED = 2


def bundle_probe(bundle: Bundle, backend: Backend) -> Array:
    """Through the graphs that read a prompt, and its last tokens through the decode graphs."""
    tokens = probe_tokens(bundle.tokenizer, bundle.spec.vocab)[: bundle.settings.context]
    schedule = onwards(bundle, bundle.keys["decode"], len(tokens) - _DECODED, len(tokens))
    return forced_logits(bundle, backend, [tokens], schedule)[0]


def check_probe(logits: Array) -> Check:
    problems = []
    if not np.isfinite(logits).all():
        problems = ["The logits are not finite."]
    elif not np.ptp(logits, axis=1).all():
        problems = ["The logits are constant across the vocabulary."]
    elif not np.ptp(logits, axis=0).any():
        problems = ["The logits are the same at every position."]
    return Check.of("probe", problems, "The logits are finite and vary.")


def check_reload(logits: Array, folder: Path, *arguments: str, module: str = "sparkport.validate.gate.probe") -> Check:
    """`module` prints the logits' hash. This one's `arguments` are a back end's name and chip."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", module, str(folder), *arguments],
        env=child_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    problems = []
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        problems = [f"A fresh process could not run it: {cause}"]
    elif child.stdout.split()[-1:] != [digest(logits)]:
        problems = ["A fresh process gets other logits."]
    return Check.of("reload", problems, "A fresh process gets bit-identical logits.")


def probe_tokens(tokenizer: Tokenizer | None, vocab: int) -> list[int]:
    return (tokenizer.encode(_TEXT, special=True) if tokenizer else [i % vocab for i in range(_TOKENS)])[:_TOKENS]


def _main(folder: str, name: str, soc: str = "") -> Array:
    with open_backend(name, soc or None) as backend:
        return bundle_probe(Bundle(folder), backend)


if __name__ == "__main__":
    print(digest(_main(*sys.argv[1:])))
