"""Every file has the hash that was recorded for it."""

from sparkport.export.genai.record import changed_files
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import ModelSubject


def check(subject: ModelSubject) -> Findings:
    changed = changed_files(subject.folder, subject.record)
    yield Check.of("files", changed, f"All {len(subject.record.files)} files have their recorded hashes.")
