"""The page that tells whoever receives a package what it is."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from sparkport.export.genai.record import README, GateSummary, PackageRecord
from sparkport.runtime.files import write_text
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.text import read_text

TESTED_WITH = {"onnxruntime-genai": "0.18.0", "onnxruntime": "1.32.0", "onnxruntime-qnn": "2.7.0"}


def write_readme(
    folder: Path, record: PackageRecord, verdict: GateSummary | None = None, versions: Mapping[str, str] | None = None
) -> None:
    """Write the README. `verdict` and `versions` are those of the package's own gate."""
    source = read_text(Path(__file__).with_name("readme.md.jinja"))
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        package=record, chip=record.soc and find_chip(record.soc), verdict=verdict, versions=versions or TESTED_WITH
    )
    write_text(folder / README, page + "\n")
