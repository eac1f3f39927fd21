"""The gate for a bundle."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from sparkport.runtime.backends.base import Backend, Device
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle
from sparkport.runtime.files import file_sha256
from sparkport.runtime.generate.model import Model
from sparkport.runtime.progress import note, track
from sparkport.validate.evaluate import Evaluation, score_windows
from sparkport.validate.gate.cases import Case, built_in_cases
from sparkport.validate.gate.chat import Reply, ask, chat_check, follow_on_device, judge
from sparkport.validate.gate.contents import check_files, check_quantised_weights, check_source_tensors
from sparkport.validate.gate.expected import Expected
from sparkport.validate.gate.probe import bundle_probe, check_probe, check_reload
from sparkport.validate.gate.record import CaseRow, Check, Validation
from sparkport.validate.result import Result
from sparkport.validate.saved_reference import SavedReference

LIMITS = {"fp32": (0.001, 0.98), "fp16": (0.002, 0.97), "w8a16": (0.01, 0.93), "w4a16": (0.2, 0.72)}
"""The most mean KL, and the least top-1 agreement. A float recipe leaves room for the NPU's 16 bits."""


def gate_bundle(
    bundle: Bundle,
    backend: Backend,
    address: str,
    expected: Expected,
    logits: Callable[[], SavedReference],
    cases: Sequence[Case] | None = None,
    windows: int | None = None,
) -> Validation:
    """`address` is the name by which a fresh process opens the back end."""
    checks = [check_files(bundle)]
    if not checks[0].passed:
        return _validation(bundle, backend.device, checks)
    random = ["The weights are random."] * bundle.manifest.source.random
    checks += [Check.of("real_weights", random, "The weights are a checkpoint's."), check_quantised_weights(bundle)]
    checks.append(check_source_tensors(bundle, expected))
    note("Probing, here and in a fresh process")
    probe = bundle_probe(bundle, backend)
    checks += [check_probe(probe), check_reload(probe, bundle.folder, address, backend.device.soc or "")]
    # Before the reference is loaded, which would count in the cases' memory.
    replies = _replies(bundle, backend, cases) if bundle.tokenizer else []
    note("Scoring held-out text")
    saved = logits()
    evaluation = score_windows(bundle, backend, saved, windows)
    note("Comparing the answers with the fp32 model's")
    rows = judge_replies(bundle, replies, expected)
    unable = Check(name="chat", passed=False, detail="The bundle has no tokenizer, so it cannot be asked anything.")
    checks += [_check_accuracy(evaluation), chat_check(rows) if rows else unable]
    expected.save(saved)
    return _validation(bundle, backend.device, checks).replace(evaluation=evaluation, cases=rows)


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
    )


def generate_replies(bundle: Bundle, backend: Backend, cases: Sequence[Case]) -> list[Reply]:
    tokenizer, context = bundle.require_tokenizer(), bundle.settings.context
    generate = Model(bundle, backend).generate_tokens
    return [ask(case, tokenizer, context, generate, backend.device.where) for case in track(cases, "Cases")]


def judge_replies(bundle: Bundle, replies: Sequence[Reply], expected: Expected) -> list[CaseRow]:
    context = bundle.settings.context
    return [judge(reply, bundle.require_tokenizer(), context, expected.answer) for reply in replies]


def _replies(bundle: Bundle, backend: Backend, cases: Sequence[Case] | None) -> list[Reply]:
    cases = cases or built_in_cases(bundle.require_tokenizer(), bundle.settings.context)
    note(f"Asking {len(cases)} chat cases")
    if backend.interactive:
        return generate_replies(bundle, backend, cases)
    with CpuBackend() as cpu:
        replies = generate_replies(bundle, cpu, cases)
    follow_on_device(bundle, backend, replies)
    return replies


def _check_accuracy(result: Evaluation) -> Check:
    most, least = LIMITS[result.recipe]
    figures = (
        f"KL {result.kl:.5f} (at most {most:g}) and top-1 {result.top1:.1%} (at least {least:.0%}) "
        f"on {result.tokens} tokens."
    )
    if result.calibration_text:
        figures += " But that is the calibration text: pass another --text."
    within = math.isfinite(result.kl) and result.kl <= most and result.top1 >= least
    return Check(name="accuracy", passed=within and not result.calibration_text, detail=figures)


def _validation(bundle: Bundle, device: Device, checks: list[Check]) -> Validation:
    complete = all(check.passed for check in checks)
    return Validation(**Result.origin(bundle, device), complete=complete, bundle_sha256=bundle.sha256, checks=checks)
