"""Make a bundle from float weights: as they are, calibrated, or calibrated to a KL budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkport.calibration.budget import meet_budget
from sparkport.calibration.data.captured_samples import CapturedSamples
from sparkport.calibration.data.corpus import load_corpus
from sparkport.calibration.data.samples import Samples, TextSamples
from sparkport.calibration.data.windows import Windows, cut_windows
from sparkport.calibration.draft_table import add_draft_table
from sparkport.calibration.quantise import quantise_bundle
from sparkport.calibration.recipe import Recipe
from sparkport.export.floats import export_bundle
from sparkport.export.staging import Finisher, staging
from sparkport.export.weights import CheckpointWeights, Weights
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.backends.qnn import require_qnn
from sparkport.runtime.bundle.bundle import Bundle, is_bundle
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.errors import CheckFailed, SparkportError
from sparkport.runtime.files import key_of
from sparkport.runtime.language.tokenizer import first_token
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.compiler import compile_bundle
from sparkport.validate.evaluate import score_windows, window_logits
from sparkport.validate.source import LazySource

_BUDGET_WINDOWS = 8


@dataclass(frozen=True)
class Job:
    weights: Weights
    source: LazySource
    """The checkpoint, which is opened only where `weights` is not enough."""
    settings: Settings
    recipe: Recipe
    out: Path
    chip: Chip | None = None
    simplify: bool = False
    quick: bool = False
    """Whether --quick was asked for. The manifest records that, and the bundle gets no draft table."""

    def run(self, text: Sequence[Path], acts: Sequence[Path], max_kl: float | None) -> tuple[Bundle, dict[str, Any]]:
        """Make the bundle. Return it with the result's fields that `max_kl` fills."""
        if self.chip:
            require_qnn()
        finisher = self._finish
        if max_kl is not None and (acts or not self.settings.whole(self.weights.spec) or not self.recipe.quantised):
            raise SparkportError("--max-kl scores a whole quantised model on text. Leave it out, or build all layers.")
        if not self.recipe.quantised:
            return export_bundle(self.weights, self.settings, self.out, simplify=self.simplify, finisher=finisher), {}
        if self.simplify:
            raise SparkportError("--simplify is for float graphs. Leave it out, or use --recipe fp32.")
        if max_kl is not None:
            return self._within_budget(self._windows(text, _BUDGET_WINDOWS), max_kl, finisher)
        samples = self._samples(acts or self._windows(text))
        return quantise_bundle(self.weights, self.settings, self.recipe, samples, self.out, finisher=finisher), {}

    def _finish(self, bundle: Bundle) -> None:
        if not self.quick:
            add_draft_table(bundle)
        if self.chip:
            compile_bundle(Bundle(bundle.folder), self.chip)

    def _windows(self, text: Sequence[Path], held_out: int = 2) -> Windows:
        tokenizer, spec = self.weights.tokenizer, self.weights.spec
        budget = self.recipe.calibration_tokens(spec, own_text=bool(text))
        corpus = load_corpus(text, tokenizer, spec.vocab, budget + 1024 * held_out)
        first = first_token(tokenizer, None) if tokenizer else self.source.checkpoint.first_token
        return cut_windows(corpus, tokenizer, first, spec, self.settings.context, budget, held_out)

    def _samples(self, data: Windows | Sequence[Path]) -> Samples:
        if isinstance(data, Windows):
            samples: Samples = TextSamples(data, self._below(), self.weights.spec, self.settings)
        else:
            samples = CapturedSamples(data, self.weights, self.settings)
        samples.record = samples.record.replace(quick=self.quick)
        return samples

    def _below(self) -> Weights:
        """Return the weights that take text from its tokens to the bundle's first layer."""
        if self.settings.whole(self.weights.spec):
            return self.weights
        self.source.checkpoint.require(["embedding.weight"])
        lower = self.settings.replace(layers=(0, self.settings.layers[0]), head=False)
        return CheckpointWeights(self.source.checkpoint, lower)

    def _within_budget(self, windows: Windows, max_kl: float, finisher: Finisher) -> tuple[Bundle, dict[str, Any]]:
        if not windows.held_out:
            raise SparkportError("The text is too short to hold any of it out for --max-kl. Pass a longer one.")
        lead = [] if windows.first is None else [windows.first]
        held_out = [(lead + window)[: self.settings.context] for window in windows.held_out]

        def score(bundle: Bundle) -> float:
            saved = window_logits(bundle, self.source, held_out, windows.source)
            return score_windows(bundle, CpuBackend(), saved).kl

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
            return stage.adopt(best.bundle).publish(finisher), {"kl": best.kl, "raised": best.raised}
