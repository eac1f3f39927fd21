"""The gate for an MLX or compressed-tensors checkpoint. Run as a program, it is the gate's fresh process."""

import gc
import sys
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.language.tokenizer import Tokenizer
from sparkport.runtime.progress import note, track
from sparkport.validate.gate.cases import Case, built_in_cases, check_cases
from sparkport.validate.gate.chat import ask, chat_check, judge
from sparkport.validate.gate.packed import Packing
from sparkport.validate.gate.probe import check_probe, check_reload, probe_tokens
from sparkport.validate.gate.record import VALIDATION, CaseRow, Check, Validation
from sparkport.validate.gate.runners import Runners, differing_settings, runners_for
from sparkport.validate.gate.untouched import digest

CONTEXT = 2048

_NOT_CHECKED = "The weights ran decoded, in fp32 transformers, and not in the kernels that will serve them."


def gate_packed(folder: Path, source: str, cases: Sequence[Case] | None) -> Validation:
    packing = Packing(folder, source)
    runners = runners_for(packing)
    tokenizer = _tokenizer(runners, folder)
    cases = cases or built_in_cases(tokenizer, CONTEXT)
    check_cases(tokenizer, cases)
    modules, others = packing.check_packed_modules(), packing.check_other_tensors()
    differing = differing_settings(runners)
    problems = [f"The config differs from the source's in {', '.join(differing)}."] if differing else [*others.problems]
    decoded, problems = runners.packed() if modules.passed and not problems else (None, problems)
    checks = [
        Check.of("packed_modules", modules.problems, f"{modules.checked} are stored as the config declares."),
        Check.of("source_tensors", problems, f"The other {others.checked} are bit-exact against the source."),
    ]
    rows: list[CaseRow] = []
    if decoded and not problems:
        probe, generate = (
            decoded.logits(probe_tokens(tokenizer, 0)),
            partial(decoded.generate, stop=tokenizer.chat.stop),
        )
        replies = [ask(case, tokenizer, CONTEXT, generate, "cpu") for case in track(cases, "Cases")]
        del decoded, generate
        gc.collect()  # the fresh process and the source need its memory
        note("Probing in a fresh process")
        checks += [check_probe(probe), check_reload(probe, folder, source, module=__name__)]
        answer = runners.answers(tokenizer.chat.stop)
        rows = [judge(reply, tokenizer, CONTEXT, answer) for reply in replies]
        checks.append(chat_check(rows))
    return Validation(
        model=packing.name,
        recipe=str(packing.reader.quantised),
        random_weights=False,
        backend="reference",
        where="cpu",
        complete=all(check.passed for check in checks),
        bundle_sha256=folder_sha256(folder),
        checks=checks,
        not_checked=[_NOT_CHECKED],
        cases=rows,
    )


def folder_sha256(folder: Path) -> str:
    """The hash of what `sha256sum` prints for the folder's visible files, in the order of their names."""
    files = sorted(path.name for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    lines = "".join(f"{file_sha256(folder / name)}  {name}\n" for name in files if name != VALIDATION)
    return sha256(lines.encode()).hexdigest()


def _tokenizer(runners: Runners, folder: str | Path) -> Tokenizer:
    if runners.tokenizer is None:
        raise SparkportError(f"{folder} has no tokenizer.json, which the chat cases need. Copy the source's there.")
    return runners.tokenizer


def _main(folder: str, source: str) -> None:
    runners = runners_for(Packing(folder, source))
    print(digest(runners.packed()[0].logits(probe_tokens(_tokenizer(runners, folder), 0))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
