"""The gate for a package."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from sparkport.export.genai.record import RECORD, PackageRecord, changed_files
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.backends.qnn import qnn_installed
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.progress import note
from sparkport.runtime.text import read_text
from sparkport.validate.gate.limits import limits_for
from sparkport.validate.gate.record import Check, Validation
from sparkport.validate.package.binaries import check_binaries
from sparkport.validate.package.comparing import SAME_GRAPHS_KL, bundle_checks
from sparkport.validate.package.reference import TURNS, Known, reference_checks
from sparkport.validate.package.rounding import RoundedBundle
from sparkport.validate.package.running import opened, runs_binaries
from sparkport.validate.package.tokenizing import check_tokenizer
from sparkport.validate.package.trials import Trial, converse, follow, held_out_text


@dataclass
class PackageGate:
    """It compares with `known`, if there is any, and else with the bundle, which also stands in for binaries."""

    folder: Path
    record: PackageRecord
    backend: Backend
    bundle: Bundle | None
    known: Sequence[Known] = ()
    max_kl: float | None = None
    min_top1: float | None = None

    def run(self) -> Validation:
        record, checks = self.record, list[Check]()
        try:
            checks.extend(self._checks())
        except BackendError as error:
            checks.append(Check(name="genai", passed=False, detail=str(error)))
        return Validation(
            model=record.source.name,
            recipe=record.settings.recipe,
            random_weights=record.source.random,
            quantised_source=record.source.quantised,
            **self.backend.device.model_dump(include={"backend", "where", "soc", "qnn_version"}),
            complete=all(check.passed for check in checks),
            bundle_sha256=file_sha256(self.folder / RECORD),
            checks=checks,
            binaries=self._binaries({check.name for check in checks}),
            not_checked=list(self._not_checked()),
        )

    def _checks(self) -> Iterator[Check]:
        record, changed = self.record, changed_files(self.folder, self.record)
        yield Check.of("files", changed, f"All {len(record.files)} have their recorded hashes.")
        if changed:
            return
        yield Check.of(
            "real_weights", ["The weights are random."] * record.source.random, "The weights are a checkpoint's."
        )
        if record.soc and qnn_installed():
            yield check_binaries(self.folder, find_chip(record.soc))
        tokenizer, first = self._tokenizer(), self.bundle.first_token if self.bundle else record.first_token
        text = held_out_text(tokenizer, record.spec.vocab, first, record.context)
        note("Running the package in genai")
        with opened(self.folder, record, self.backend.device, self.bundle) as genai:
            trial = partial(Trial, genai, record.chat.stop)
            full = follow(trial(), text)
            yield self._check_refusals(full, trial)
            if tokenizer:
                yield check_tokenizer(genai, tokenizer)
            if self.known:
                scored = [known.score(follow(trial(), known.tokens, TURNS)) for known in self.known]
                limits = limits_for(record.settings.recipe, record.bundle_format_version, self.max_kl, self.min_top1)
                yield from reference_checks(scored, limits, record.context)
                return
            chat = converse(trial(), tokenizer, text)
        note("Running the same tokens through the bundle")
        assert self.bundle is not None
        bundle = self.bundle if record.embedding_kl is None else RoundedBundle(self.bundle.folder)
        most = SAME_GRAPHS_KL[record.settings.kv_bits] if self.max_kl is None else self.max_kl
        yield from bundle_checks(chat, full, bundle, self.backend, most)

    def _check_refusals(self, full: Trial, trial: Callable[[], Trial]) -> Check:
        """What the package cannot do must be an error in the app, and never a wrong answer."""
        record, asked = self.record, {}
        asked[f"token {record.context + 1}"] = full.refuses(full.tokens[-1:], "context")
        if record.first_token is not None:
            other = (record.first_token + 1) % record.spec.vocab
            asked["a prompt with another first token"] = trial().refuses([other], "must start with")
        if record.first_token is not None and record.second_tokens and record.second_tokens.clipping:
            opening = [record.first_token, record.second_tokens.clipping[-1]]
            asked["a second token that would clip"] = trial().refuses(opening, "may clip")
        problems = [f"genai gives no clear error for {what}." for what, refused in asked.items() if not refused]
        return Check.of(
            "refusals", problems, f"The context fills, and genai gives an error for {' and for '.join(asked)}."
        )

    def _tokenizer(self) -> Tokenizer | None:
        """The source's; without the bundle, the package's own file as the tokenizers library reads it."""
        if self.bundle:
            return self.bundle.tokenizer
        present = "tokenizer.json" in self.record.files
        return Tokenizer(read_text(self.folder / "tokenizer.json"), self.record.chat) if present else None

    def _binaries(self, checked: set[str]) -> Literal["run", "inspected", "neither", "none"]:
        if self.record.soc is None:
            return "none"
        if "logits" in checked and runs_binaries(self.record, self.backend.device):
            return "run"
        return "inspected" if "binaries" in checked else "neither"

    def _not_checked(self) -> Iterator[str]:
        record, device = self.record, self.backend.device
        if record.soc and not runs_binaries(record, device):
            yield (
                f"Running the context binaries for {record.soc}, which {'this emulator' if device.soc else 'the CPU'} "
                "cannot load. The graphs that they were compiled from ran in their place. Gate on the chip."
            )
        if self.known and (length := len(self.known[0].tokens)) < record.context:
            yield f"The logits past token {length}, where the reference ends. Save it with `sparkport gate BUNDLE`."
        if "tokenizer.json" not in record.files:
            yield "genai's tokenizer, since the model has none."
