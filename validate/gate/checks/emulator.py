"""The NPU computes what the CPU does: every slice, and every shape of graph, runs once on QNN's emulator."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from sparkport.runtime.backends.qnn import QnnBackend, qnn_installed
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import EMULATED_CHIP, find_chip
from sparkport.runtime.npu.compiler import check_bundle_runs
from sparkport.runtime.progress import note
from sparkport.validate.gate.emulation import choose_graphs, emulate, record_runs
from sparkport.validate.gate.record import Check, EmulatorRow, Findings, NotChecked
from sparkport.validate.gate.subjects import BundleSubject, ModelSubject, PackageSubject
from sparkport.validate.gate.verdict import current_validation
from sparkport.validate.held_out import long_chat
from sparkport.validate.result import counted

_UNCHECKED = "Whether the NPU computes what the CPU does: {}"


def check_bundle(subject: BundleSubject) -> Findings:
    """Run the emulator if the gate is on `cpu`. On any other back end, all the checks run on QNN already."""
    if subject.backend.device.where == "cpu" and subject.whole_gate:
        manifest = subject.bundle.manifest
        chips = [binary.soc for binary in manifest.binaries] or [manifest.settings.soc or EMULATED_CHIP.key]
        yield from _start(subject, subject.bundle, list(dict.fromkeys(chips)))


def check_package(subject: PackageSubject) -> Findings:
    """Run the emulator for a chip's package, unless its bundle has passed on that chip."""
    if (soc := subject.record.soc) and subject.bundle:
        earlier = current_validation(subject.bundle.folder, subject.bundle.sha256)
        if not (earlier and earlier.complete and soc in (earlier.soc, *(row.soc for row in earlier.emulator))):
            yield from _start(subject, subject.bundle, [soc])


def _start(subject: ModelSubject, bundle: Bundle, chips: Sequence[str]) -> Findings:
    """Start the emulator in the background, since it is slow and the later checks can go on beside it."""
    if not (subject.emulator and qnn_installed()):
        yield NotChecked(_UNCHECKED.format("QNN is not installed." if subject.emulator else "--no-emulator skips it."))
        return
    thread, backends = subject.resources.enter_context(ThreadPoolExecutor(1)), []
    for soc in chips:
        try:
            check_bundle_runs(bundle, chip := find_chip(soc))
            backends.append(subject.resources.enter_context(QnnBackend(chip)))
        except SparkportError as error:
            yield NotChecked(_UNCHECKED.format(error))
    if backends:
        note("Running graphs on the emulator, beside the other checks")
        runs = record_runs(bundle, long_chat(bundle), choose_graphs(bundle))
        yield thread.submit(lambda: [*_findings([row for npu in backends for row in emulate(bundle, npu, runs)])])


def _findings(rows: Sequence[EmulatorRow]) -> Iterator[EmulatorRow | Check]:
    yield from rows
    problems = [
        row.error
        or f"{row.graph} on the {row.soc}: {row.output} has an SNR of {row.snr_db} dB against the CPU (at least "
        f"{row.least_db:g})."
        for row in rows
        if not row.passed
    ]
    chips, worst = ", ".join(dict.fromkeys(row.soc for row in rows)), min(row.snr_db or 0 for row in rows)
    detail = (
        f"QNN for the {chips} agrees with the CPU to an SNR of {worst} dB or more, on {counted(len(rows), 'graph')}."
    )
    check = Check.of("emulator", problems, detail)
    advice = " `sparkport bisect --backend qnn` names the stage." * bool(problems)
    yield check.replace(detail=check.detail + advice)
