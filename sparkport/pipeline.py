"""Make a bundle from float weights: as they are, calibrated, or calibrated to a KL budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from calibration.acts import CapturedSamples
from calibration.budget import meet_budget
from calibration.corpus import load_corpus
from calibration.quantise import quantise_bundle
from calibration.recipe import Recipe
from calibration.samples import Samples, TextSamples
from calibration.windows import Windows, cut_windows
from export.floats import export_bundle
from export.staging import Polish, staging
from export.weights import CheckpointWeights, Weights
from models.checkpoint import Checkpoint
from models.reference import Reference
from runtime.backends.cpu.backend import CpuBackend
from runtime.backends.qnn import require_qnn
from runtime.bundle import Bundle, is_bundle
from runtime.chips import Chip
from runtime.compiler import compile_bundle
from runtime.errors import CheckFailed, SparkportError
from runtime.files import key_of
from runtime.manifest import Settings
from validate.evaluate import evaluate, window_logits

_BUDGET_WINDOWS = 8


@dataclass(frozen=True)
class Job:
    weights: Weights
    source: Callable[[], Checkpoint]
    """Called only where `weights` is not enough."""
    settings: Settings
    recipe: Recipe
    out: Path
    chip: Chip | None = None
    simplify: bool = False

    def run(
        self,
        text: Sequence[Path] = (),
        acts: Sequence[Path] = (),
        max_kl: float | None = None,
        trust_remote_code: bool = False,
    ) -> tuple[Bundle, dict[str, Any]]:
        """The bundle, and what a budget has to report."""
        polish: Polish = None
        if self.chip:
            require_qnn()
            polish = partial(compile_bundle, chip=self.chip)
        if max_kl is not None and (acts or not self._whole or not self.recipe.quantised):
            raise SparkportError("--max-kl scores a whole quantised model on text. Leave it out, or build all layers.")
        if not self.recipe.quantised:
            return export_bundle(self.weights, self.settings, self.out, simplify=self.simplify, polish=polish), {}
        if self.simplify:
            raise SparkportError("--simplify is for float graphs. Leave it out, or use --recipe fp32.")
        if max_kl is not None:
            return self._within_budget(self._windows(text, _BUDGET_WINDOWS), max_kl, trust_remote_code, polish)
        samples = CapturedSamples(acts, self.weights, self.settings) if acts else self._samples(self._windows(text))
        return quantise_bundle(self.weights, self.settings, self.recipe, samples, self.out, polish=polish), {}

    @property
    def _whole(self) -> bool:
        return self.settings.whole(self.weights.spec)

    def _windows(self, text: Sequence[Path], held_out: int = 2) -> Windows:
        vocabulary, spec, budget = self.weights.vocabulary, self.weights.spec, self.recipe.calibration_tokens
        corpus = load_corpus(text, vocabulary, spec.vocab, budget + 1024 * held_out)
        first = vocabulary.first_token if vocabulary else self.source().bos
        return cut_windows(corpus, vocabulary, first, spec, self.settings.context, budget, held_out)

    def _samples(self, windows: Windows) -> Samples:
        below = self.weights
        if not self._whole:
            self.source().require(["embedding.weight"])
            below = CheckpointWeights(
                self.source(), self.settings.replace(layers=(0, self.settings.layers[0]), head=False)
            )
        return TextSamples(windows, below, self.weights.spec, self.settings)

    def _within_budget(
        self, windows: Windows, max_kl: float, trust_remote_code: bool, polish: Polish
    ) -> tuple[Bundle, dict[str, Any]]:
        if not windows.held_out:
            raise SparkportError("The text is too short to hold any of it out for --max-kl. Pass a longer one.")
        lead = [] if windows.first is None else [windows.first]
        held_out = [(lead + window)[: self.settings.context] for window in windows.held_out]
        reference = Reference(self.source(), trust_remote_code)

        def score(bundle: Bundle) -> float:
            saved = window_logits(bundle, lambda: reference, held_out, windows.source, cached=not trust_remote_code)
            return evaluate(bundle, CpuBackend(), saved).kl

        with staging(self.out, self.weights.source, self.settings, windows) as stage:

            def build(recipe: Recipe) -> Bundle:
                trial = stage.scratch / key_of(recipe)
                if is_bundle(trial):
                    return Bundle(trial)
                return quantise_bundle(self.weights, self.settings, recipe, self._samples(windows), trial, rank=True)

            best = meet_budget(self.recipe, max_kl, build, score)
            if not best.kl <= max_kl:
                raise CheckFailed(
                    f"KL is {best.kl:.5f} with every matrix at 8 bits, over --max-kl {max_kl:g}, so nothing was "
                    f"written. Raise the budget{', or try --kv-bits 16' * (self.settings.kv_bits == 8)}."
                )
            return stage.adopt(best.bundle).publish(polish), {"kl": best.kl, "raised": best.raised}
