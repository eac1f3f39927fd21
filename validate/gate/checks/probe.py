"""The logits of a fixed prompt, here and again in a fresh process: this module, run as a program."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.files import child_environment
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note
from sparkport.validate.gate.checks.source_tensors import digest
from sparkport.validate.gate.packed.packing import Packing
from sparkport.validate.gate.packed.runners import runners_for
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import BundleSubject, CheckpointSubject
from sparkport.validate.schedules import onwards

_TEXT = "The quick brown fox jumps over the lazy dog, and 12 + 30 = 42."
_TOKENS = 16
_DECODED = 2


def check_bundle(subject: BundleSubject) -> Findings:
    note("Running a fixed prompt, here and in a fresh process")
    yield check_probe(logits := bundle_probe(subject.bundle, subject.backend))
    yield check_reload(logits, subject.bundle.folder, subject.address, subject.backend.device.soc or "")


def check_checkpoint(subject: CheckpointSubject) -> Findings:
    yield check_probe(logits := subject.decoded[0].logits(probe_tokens(subject.tokenizer, 0)))
    subject.replies  # noqa: B018  # they need the decoded model, whose memory the fresh process and the source need
    del subject.decoded
    gc.collect()
    note("Running a fixed prompt in a fresh process")
    yield check_reload(logits, subject.folder, subject.source)


def bundle_probe(bundle: Bundle, backend: Backend) -> Array:
    """Run the prompt through the prefill graphs, and its last tokens through the decode graphs."""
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


def check_reload(logits: Array, folder: Path, *arguments: str) -> Check:
    """Probe again in a fresh process. `arguments` are a back end's name and chip, or a checkpoint's source."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(folder), *arguments],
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
        problems = ["A fresh process gets different logits."]
    return Check.of("reload", problems, "A fresh process gets bit-identical logits.")


def probe_tokens(tokenizer: Tokenizer | None, vocab: int) -> list[int]:
    return (tokenizer.encode(_TEXT, special=True) if tokenizer else [i % vocab for i in range(_TOKENS)])[:_TOKENS]


def _main(folder: str, name: str, soc: str = "") -> Array:
    if not Path(folder, MANIFEST).exists():
        runners = runners_for(Packing(folder, name))
        return runners.packed()[0].logits(probe_tokens(runners.tokenizer, 0))
    with open_backend(name, soc or None) as backend:
        return bundle_probe(Bundle(folder), backend)


if __name__ == "__main__":
    print(digest(_main(*sys.argv[1:])))
