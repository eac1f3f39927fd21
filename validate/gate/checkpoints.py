"""The gate for an MLX or compressed-tensors checkpoint. It runs as its decoded weights, in fp32 transformers."""

from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path

from sparkport.models.checkpoint import Checkpoint
from sparkport.models.reference import Reference
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.progress import note, track
from sparkport.validate.gate.cases import Case, built_in_cases
from sparkport.validate.gate.chat import ask, chat_check, judge
from sparkport.validate.gate.expected import reference_answer
from sparkport.validate.gate.packed import check_other_tensors, check_packed_modules
from sparkport.validate.gate.probe import check_probe, check_reload, checkpoint_probe
from sparkport.validate.gate.record import VALIDATION, CaseRow, Check, Validation

CONTEXT = 2048


def gate_checkpoint(folder: Path, packed: Checkpoint, source: Checkpoint, cases: Sequence[Case] | None) -> Validation:
    tokenizer, decoded, original = packed.tokenizer(), Reference(packed), Reference(source)
    if tokenizer is None:
        raise SparkportError(f"{folder} has no tokenizer.json, which the chat cases need. Copy the source's there.")
    if source.quantised:
        raise SparkportError(f"{source.name} is quantised itself. Pass the original model as --source.")
    modules, others = check_packed_modules(packed), check_other_tensors(packed, source)
    checks = [
        Check.of("packed_modules", modules.problems, f"{modules.checked} are stored as the config declares."),
        Check.of("source_tensors", others.problems, f"The other {others.checked} are bit-exact against the source."),
    ]
    rows: list[CaseRow] = []
    if modules.passed and others.passed:
        note("Probing, here and in a fresh process")
        probe, stop = checkpoint_probe(decoded), tokenizer.chat.stop
        checks += [check_probe(probe), check_reload(probe, folder)]
        cases = cases or built_in_cases(tokenizer, CONTEXT)
        generate = partial(decoded.generate, stop=stop)
        replies = [ask(case, tokenizer, CONTEXT, generate, "cpu") for case in track(cases, "Cases")]
        answer = partial(reference_answer, original, stop)
        rows = [judge(reply, tokenizer, CONTEXT, answer) for reply in replies]
        checks.append(chat_check(rows))
    return Validation(
        model=packed.name,
        recipe=str(packed.quantised),
        random_weights=packed.random,
        backend="reference",
        where="cpu",
        complete=all(check.passed for check in checks),
        bundle_sha256=folder_sha256(folder),
        checks=checks,
        cases=rows,
    )


def folder_sha256(folder: Path) -> str:
    """The hash of what `sha256sum` prints for the folder's visible files, in the order of their names."""
    files = sorted(path.name for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    lines = "".join(f"{file_sha256(folder / name)}  {name}\n" for name in files if name != VALIDATION)
    return sha256(lines.encode()).hexdigest()
