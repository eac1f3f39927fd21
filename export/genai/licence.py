"""The source model's licence, which goes wherever its weights go."""

import re
import shutil
from pathlib import Path

from huggingface_hub import metadata_load

from sparkport.export.genai.record import Licence
from sparkport.models.files import Files, open_files
from sparkport.runtime.bundle.manifest import Provenance
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note

_LEGAL = re.compile(r"(model[-_])?(licen[cs]e|notice|copying|use_policy)([-_.][\w.-]+)?", re.IGNORECASE)
_USUAL = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")


def copy_licence(source: Provenance, folder: Path) -> Licence:
    if not (place := source.weights or source.model):
        return Licence()
    try:
        files = _files(place, source.revision)
        card = files.find("README.md", optional=True)
        names = [name for name in sorted({*files.names(), *_USUAL}) if _LEGAL.fullmatch(name)]
        found = {name: path for name in names if (path := files.find(name, optional=True))}
        if not (found or card or files.names()):
            raise FileNotFoundError(place)
    except (SparkportError, OSError):
        note(f"Warning: {place} cannot be reached, so the package has no licence. Copy it in before you ship.")
        return Licence(found=False)
    for name, path in found.items():
        shutil.copyfile(path, folder / name)
    return Licence(name=_declared(card) if card else None, files=tuple(found))


def _files(place: str, revision: str | None) -> Files:
    """Open the source's files, which for a GGUF file are those beside it."""
    path = Path(place)
    if path.is_absolute():
        return open_files(str(path.parent) if path.is_file() else place)
    return open_files("/".join(place.split("/")[:2]), revision)


def _declared(card: Path) -> str | None:
    try:
        fields = metadata_load(card) or {}
    except Exception:  # a model card is prose, and YAML's errors share no base with the library's own
        return None
    name = fields.get("license_name") or fields.get("license")
    return name if isinstance(name, str) else None
