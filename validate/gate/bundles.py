"""The gate for a bundle."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle
from sparkport.runtime.errors import BackendError, DamagedBundle
from sparkport.runtime.files import file_sha256
from sparkport.runtime.npu.inspection import Inspection, inspect_binaries
from sparkport.runtime.progress import note
from sparkport.validate.evaluate import reference_logits, score_windows
from sparkport.validate.gate.binaries import binary_rows, check_binaries, unchecked_binaries, weakest
from sparkport.validate.gate.cases import Case, built_in_cases, check_cases
from sparkport.validate.gate.chat import chat_check, judge, replies_on
from sparkport.validate.gate.contents import check_files, check_quantised_weights
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.graphs import check_graphs, run_graphs
from sparkport.validate.gate.limits import check_accuracy
from sparkport.validate.gate.probe import bundle_probe, check_probe, check_reload
from sparkport.validate.gate.record import CaseRow, Check, GraphRow, Limits, Validation
from sparkport.validate.gate.tables import check_tables
from sparkport.validate.gate.tokenizer import check_tokenizer
from sparkport.validate.gate.untouched import check_source_tensors
from sparkport.validate.held_out import HeldOut, long_chat
from sparkport.validate.result import Result
from sparkport.validate.scores import Evaluation

# After a failure of one of these, the rest would mislead or could not run.
_LAST_IF_FAILED = ("files", "tokenizer", "tables", "binaries")
_LACKING = "{}: the saved reference lacks that, and the fp32 model is not at hand. Save one with `gate` of this bundle."


@dataclass
class BundleGate:
    """`address` is the name by which a fresh process opens the back end. `text` is read once the files are sound."""

    bundle: Bundle
    backend: Backend
    address: str
    expected: Expected
    limits: Limits
    text: Callable[[], HeldOut]
    cases: Sequence[Case] | None = None
    windows: int | None = None
    _not_checked: list[str] = field(default_factory=list)
    _inspections: list[Inspection] = field(default_factory=list)
    _graphs: list[GraphRow] = field(default_factory=list)
    _answers: list[CaseRow] = field(default_factory=list)
    _evaluation: Evaluation | None = None

    def run(self) -> Validation:
        checks = []
        for check in self._checks():
            checks.append(check)
            if not check.passed and check.name in _LAST_IF_FAILED:
                self._not_checked.append(f"All that comes after {check.name}, since that failed.")
                break
        ran = self.backend if self._evaluation else None
        binaries = binary_rows(self.bundle, ran, self._inspections) if self._inspections else []
        return Validation(
            **Result.origin(self.bundle, self.backend.device),
            complete=all(check.passed for check in checks),
            bundle_sha256=self.bundle.sha256,
            checks=checks,
            not_checked=self._not_checked + unchecked_binaries(binaries),
            binaries=weakest(binaries) if binaries or not self.bundle.manifest.binaries else "neither",
            binary_files=binaries,
            limits=self.limits,
            evaluation=self._evaluation,
            graphs=self._graphs,
            cases=self._answers,
        )

    def _checks(self) -> Iterator[Check]:
        bundle, expected = self.bundle, self.expected
        yield check_files(bundle)
        if (hashes := expected.tokenizer()) is None:
            self._lacks("The tokenizer, chat template and stop tokens")
        else:
            yield check_tokenizer(bundle, hashes)
        text = None if expected.saved else self.text()
        if self.cases:
            check_cases(bundle.require_tokenizer(), self.cases)
        try:
            yield from self._contents()
            yield from self._runs(text)
        except (BackendError, DamagedBundle) as error:
            if isinstance(error, BackendError) and self.backend.device.where != "cpu":
                raise  # the device or the way to it may be at fault
            yield Check(name="loads", passed=False, detail=str(error))

    def _contents(self) -> Iterator[Check]:
        bundle, expected = self.bundle, self.expected
        random = ["The weights are random."] * bundle.manifest.source.random
        yield Check.of("real_weights", random, "The weights are a checkpoint's.")
        yield check_quantised_weights(bundle)
        if (digests := expected.digests()) is None:
            self._lacks("The tensors that must be bit-exact")
        else:
            yield check_source_tensors(bundle, digests)
        check, lacking = check_tables(bundle, expected)
        self._lacks(*lacking)
        yield check
        if bundle.manifest.binaries:
            self._inspections = inspect_binaries(bundle)
            yield check_binaries(self._inspections)

    def _runs(self, text: HeldOut | None) -> Iterator[Check]:
        bundle, backend, expected, context = self.bundle, self.backend, self.expected, self.bundle.settings.context
        note("Probing, here and in a fresh process")
        probe = bundle_probe(bundle, backend)
        yield check_probe(probe)
        yield check_reload(probe, bundle.folder, self.address, backend.device.soc or "")

        tokenizer = bundle.tokenizer
        replies = replies_on(bundle, backend, self.cases or built_in_cases(tokenizer, context)) if tokenizer else []

        note("Scoring held-out text")
        saved = reference_logits(bundle, expected.source, text) if text else expected.saved
        assert saved is not None
        evaluation = score_windows(bundle, backend, saved, self.windows)
        yield check_accuracy(evaluation, self.limits)

        note("Running every graph to the end of its context")
        chat = expected.long_chat(long_chat(bundle, text.running if text else ()))
        self._graphs = run_graphs(bundle, backend, chat, self.limits.max_kl)
        self._evaluation = evaluation
        if (known := int(chat.positions.max(initial=saved.windows.shape[1] - 1)) + 1) < context:
            self._lacks(f"Positions from {known} on against fp32 (the graphs were only compared with each other)")
        if self._graphs:
            yield check_graphs(self._graphs, bundle.spec)

        if tokenizer:
            note("Comparing the answers with the fp32 model's")
            self._answers = [judge(reply, tokenizer, context, expected.answer) for reply in replies]
            yield chat_check(self._answers)
        else:
            yield Check(
                name="chat", passed=False, detail="The bundle has no tokenizer, so it cannot be asked anything."
            )
        expected.save(saved)

    def _lacks(self, *things: str) -> None:
        self._not_checked += map(_LACKING.format, things)


def damaged_bundle(folder: Path, backend: str, problem: str) -> Validation:
    """For one that cannot even be opened."""
    return Validation(
        model=folder.name,
        recipe="unknown",
        random_weights=False,
        backend=backend,
        where="cpu",
        complete=False,
        bundle_sha256=file_sha256(folder / MANIFEST),
        checks=[Check(name="files", passed=False, detail=problem)],
        binaries="neither",
    )
