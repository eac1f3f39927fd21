"""The page that tells whoever receives a package what it is."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from sparkport.export.genai.record import README, PackageRecord, Verdict
from sparkport.runtime.files import write_text
from sparkport.runtime.npu.chips import find_chip

TESTED_WITH = {"onnxruntime-genai": "0.18.0", "onnxruntime": "1.32.0", "onnxruntime-qnn": "2.7.0"}


def write_readme(
    folder: Path, record: PackageRecord, verdict: Verdict | None = None, versions: Mapping[str, str] | None = None
) -> None:
    """`verdict` and `versions` are those of the package's own gate."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("readme.md.jinja").render(
        package=record, chip=record.soc and find_chip(record.soc), verdict=verdict, versions=versions or TESTED_WITH
    )
    write_text(folder / README, page)
