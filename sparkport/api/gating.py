"""The checks before publishing."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Unpack

from pydantic import Field

from sparkport.api.arguments import Count, File, Files, SourceFlags, path, paths, public, source_of
from sparkport.api.outputs import guard_outputs
from sparkport.api.packaging import gate_summary
from sparkport.api.scoring import Limit
from sparkport.export.genai.package import Package, check_backend, runs_binaries
from sparkport.export.genai.readme import TESTED_WITH, write_readme
from sparkport.export.genai.record import (
    RECORD,
    is_genai_package,
    is_package,
    read_record,
)
from sparkport.models.checkpoint import Source
from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.choice import backend_for
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle, is_bundle
from sparkport.runtime.errors import DamagedBundle, SparkportError
from sparkport.runtime.files import check_writable, file_sha256
from sparkport.runtime.language.template import on_date
from sparkport.runtime.progress import note
from sparkport.validate.gate.cases import Case, built_in_cases, check_cases, read_cases
from sparkport.validate.gate.checks.genai_logits import known_sequences
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.limits import limits_for
from sparkport.validate.gate.origin import find_origin, restored
from sparkport.validate.gate.packed.packing import Packing
from sparkport.validate.gate.packed.runners import runners_for
from sparkport.validate.gate.record import VALIDATION, Check, Validation
from sparkport.validate.gate.recording import Recording
from sparkport.validate.gate.runner import run_gate
from sparkport.validate.gate.subjects import BundleSubject, CheckpointSubject, PackageSubject
from sparkport.validate.held_out import hold_out
from sparkport.validate.saved_reference import SavedReference
from sparkport.validate.source import source_for

_DATE = datetime(2025, 1, 15, 12)
"""Some chat templates print today's date. With this one, a gate gives the same result on any day."""


@public
def gate(
    bundle: File,
    *,
    source: File | None = None,
    cases: File | None = None,
    text: Files = None,
    windows: Count | None = None,
    window_tokens: Count | None = None,
    max_kl: Limit | None = None,
    min_top1: Annotated[float, Field(ge=0)] | None = None,
    backend: str = "cpu",
    soc: str | None = None,
    reference: File | None = None,
    save_reference: File | None = None,
    emulator: bool = True,
    **flags: Unpack[SourceFlags],
) -> Validation:
    """Check a bundle, a package or a packed checkpoint, and write validation.json into its folder."""
    folder, requested = path(bundle), source_of(flags)
    asked = read_cases(path(cases)) if cases else None
    check_writable(folder / VALIDATION)
    recording = Recording(folder)
    guard_outputs(save_reference, inputs=[bundle, source, flags, text, cases, reference])
    if min_top1 is not None and min_top1 > 1:
        raise SparkportError(f"--min-top1 is a share between 0 and 1, not {min_top1:g}. For 95% write 0.95.")
    if reference and (text or window_tokens or save_reference):
        raise SparkportError(
            "The --reference file already holds the text to score. Leave out --text, --window-tokens and "
            "--save-reference."
        )

    for_bundles = (text, windows, window_tokens, save_reference, requested.named, requested.revision, requested.adapter)
    if is_genai_package(folder):
        if any(for_bundles):
            raise SparkportError(
                "A package is gated against its bundle or a saved reference. "
                "Pass only --source, --reference, --cases, --backend, --soc, --max-kl, --min-top1."
            )
        return _gate_package(
            folder,
            recording,
            path(source),
            backend,
            soc,
            path(reference),
            emulator,
            asked,
            max_kl=max_kl,
            min_top1=min_top1,
        )
    if (folder / "config.json").exists() and not (folder / MANIFEST).exists():
        if source is None:
            raise SparkportError(f"{folder} is a checkpoint, not a bundle. Name its original with --source.")
        if backend != "cpu" or any((soc, reference, *for_bundles)) or (max_kl, min_top1) != (None, None):
            raise SparkportError("A checkpoint is gated on the CPU, against its original. Pass only --source, --cases.")
        checked = [file.name for pattern in ("*.safetensors", "*.json", "*.jinja") for file in folder.glob(pattern)]
        with on_date(_DATE):
            return recording.write(run_gate(_checkpoint(folder, str(source), asked)), set(checked) - {VALIDATION})

    try:
        opened = Bundle(folder)
    except DamagedBundle as error:
        return recording.write(_damaged(folder, backend, str(error)), [MANIFEST])
    opened.require_whole()
    with ExitStack() as stack:
        whole = opened
        if opened.manifest.left_out:
            named = path(source) if source and is_bundle(path(source)) else None
            whole, source = _with_graphs(opened, named, backend, stack), None if named else source
        if source and requested.model:
            raise SparkportError("For a bundle, --source is another name of --model. Pass one of them.")
        saved = SavedReference.of(path(reference), whole) if reference else None
        original = source_for(whole, requested.replace(model=requested.model or (source and str(source))))
        if saved is None:
            original.reference  # noqa: B018  # refused now, if it is missing
        whole.check_fits(saved.windows.shape[1] if saved else window_tokens or 0, "A window")
        expected = Expected(whole, original, saved, saving=bool(save_reference))
        limits = limits_for(whole.settings.recipe, whole.manifest.format_version, max_kl, min_top1)
        held_out = partial(hold_out, whole, paths(text), windows, window_tokens)
        running = stack.enter_context(backend_for(whole, backend, soc))
        subject = BundleSubject(
            folder, opened.manifest, running, emulator, whole, backend, expected, limits, held_out, asked, windows
        )
        with on_date(_DATE):
            result = run_gate(subject)
        if save_reference and result.evaluation:
            subject.reference.copy(path(save_reference), expected.learnt)
    return recording.write(result, [MANIFEST, *opened.manifest.files])


def _with_graphs(cut: Bundle, named: Path | None, backend: str, stack: ExitStack) -> Bundle:
    """Give a cut-down bundle back its graphs. Without them, only a device that loads its binaries can gate it."""
    if is_package(cut.folder) and (origin := find_origin(read_record(cut.folder), named)):
        return restored(cut, origin, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkport-"))))
    if backend == "cpu":
        raise SparkportError(
            f"{cut.folder} was cut down to the context binaries for {cut.settings.soc}, which the CPU cannot run. "
            "Name the bundle that it was packaged from with --source, or gate on the chip with --backend."
        )
    return cut


def _gate_unrecorded(bundle: Bundle | None) -> Validation:
    """Compare a package's bundle with the fp32 model. Which chat cases suit it is not known, so it is asked none."""
    assert bundle is not None
    note("The package's bundle has not been gated, so it is compared with the fp32 model now")
    expected, text = Expected(bundle, source_for(bundle, Source())), partial(hold_out, bundle)
    limits = limits_for(bundle.settings.recipe, bundle.manifest.format_version)
    with open_backend("cpu") as cpu, on_date(_DATE):
        subject = BundleSubject(bundle.folder, bundle.manifest, cpu, False, bundle, "cpu", expected, limits, text)
        return run_gate(replace(subject, whole_gate=False))


def _damaged(folder: Path, backend: str, problem: str) -> Validation:
    """Return the result for a bundle that cannot even be opened."""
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


def _checkpoint(folder: Path, source: str, cases: list[Case] | None) -> CheckpointSubject:
    runners = runners_for(packing := Packing(folder, source))
    if (tokenizer := runners.tokenizer) is None:
        raise SparkportError(f"{folder} has no tokenizer.json, which the chat cases need. Copy the source's there.")
    check_cases(tokenizer, cases := cases or built_in_cases(tokenizer, CheckpointSubject.context))
    return CheckpointSubject(folder, source, packing, runners, tokenizer, cases)


def _gate_package(
    folder: Path,
    recording: Recording,
    source: Path | None,
    backend: str,
    soc: str | None,
    reference: Path | None,
    emulator: bool,
    cases: list[Case] | None,
    **limits: float | None,
) -> Validation:
    """Gate a package against the bundle `source`, and write the result into validation.json and the README."""
    record = read_record(folder)
    check_backend(folder, record, backend, soc)
    if limits["min_top1"] is not None and not reference:
        raise SparkportError(
            "A package must give exactly its bundle's tokens, so --min-top1 does not apply. Leave it out, or pass "
            "--reference."
        )
    if find_spec("onnxruntime_genai") is None:
        raise SparkportError("A package is gated in onnxruntime-genai. Run `pip install 'sparkport[genai]'`.")
    if cases:
        (package := Package(folder)).require_client()
        check_cases(package.require_tokenizer(), cases)
    saved = SavedReference(reference, record.source.sha256, record.settings.layers) if reference else None
    if saved:
        known_sequences(saved, record)  # refused now, if there are none
    bundle = find_origin(record, source)
    if bundle is None and saved is None:
        raise SparkportError(
            f"The bundle that {folder} was made from cannot be found. Name it with --source, or pass a --reference "
            "that `sparkport gate BUNDLE --save-reference` wrote."
        )
    with open_backend(backend, soc or record.soc) as running:
        if bundle is None and record.soc and not runs_binaries(record, running.device):
            raise SparkportError(
                f"This back end cannot load the binaries for {record.soc}, and needs the bundle's graphs in their "
                "place. Name the bundle with --source, or gate on the chip with --backend qnn."
            )
        gate_bundle = partial(_gate_unrecorded, bundle)
        result = run_gate(
            PackageSubject(folder, record, running, emulator, bundle, gate_bundle, saved, cases, **limits)
        )
    versions = {name: version(name) for name in TESTED_WITH if name != "onnxruntime-qnn" or backend == "qnn"}

    def update_readme() -> None:
        write_readme(folder, record, gate_summary(folder, result.bundle_sha256), versions)

    return recording.write(result, [RECORD, *record.files], update_readme)
