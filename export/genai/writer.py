"""Write a package. It appears whole, in a new folder or in place of an earlier package."""

from collections.abc import Sequence
from pathlib import Path

from sparkport.export.genai.clients import write_clients
from sparkport.export.genai.cutting import cut_bundle
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.licence import copy_licence
from sparkport.export.genai.pipeline import HOST_DATA, Pipelines
from sparkport.export.genai.readme import write_readme
from sparkport.export.genai.record import README, RECORD, PackageRecord, remember_bundle
from sparkport.export.genai.slices import memory_of, write_binaries, write_graphs
from sparkport.export.genai.speculative.opening import run_opening
from sparkport.export.genai.tables import write_tables
from sparkport.export.genai.tokenizer import write_tokenizer
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.bundle import Bundle, record_files
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.files import RECORDS, write_text
from sparkport.runtime.npu.chips import Chip, find_chip
from sparkport.runtime.npu.memory import npu_memory
from sparkport.runtime.publishing import Replaceable, publishing

PACKAGE = Replaceable("package", RECORD, (README, *RECORDS))


def write_package(bundle: Bundle, plan: PackageRecord, opening: Sequence[int], out: Path) -> PackageRecord:
    """Write the package that `plan` describes, with the cache of `opening`, and return the completed record."""
    chip = find_chip(plan.soc) if plan.soc else None
    with publishing(out, PACKAGE) as folder:
        manifest = write_tables(bundle, folder, narrow=plan.embedding_bits == 8).replace(
            second_tokens=plan.second_tokens
        )
        if plan.kind == "genai":
            record = _write_genai(bundle, plan, manifest, opening, folder, chip)
        else:
            binaries = cut_bundle(bundle, manifest, folder, chip).binaries
            memory = npu_memory(Bundle(folder), chip) if chip else None
            record = plan.replace(qnn_version=binaries[0].qnn_version if chip else None, npu_memory=memory)
        licence = copy_licence(bundle.manifest.source, folder)
        record = record.replace(licence=licence, files=record_files(folder, _names(folder)))
        write_readme(folder, record)
        write_text(folder / RECORD, record.model_dump_json(indent=1) + "\n")
    remember_bundle(bundle.sha256, bundle.folder)
    return record


def layouts_of(bundle: Bundle, record: PackageRecord) -> list[PackageLayout]:
    """Return the layout of the plain config, and then that of each of the clients' contexts."""
    plain = PackageLayout(bundle, record.context)
    return [plain, *plain.for_clients(record.client_contexts)]


def _write_genai(
    bundle: Bundle, plan: PackageRecord, manifest: Manifest, opening: Sequence[int], folder: Path, chip: Chip | None
) -> PackageRecord:
    layouts, data = layouts_of(bundle, plan), DataFile(folder / HOST_DATA)
    layout, pipelines = layouts[0], Pipelines(layouts, data, chip, plan.shared_weights)
    if tokenizer := bundle.tokenizer:
        write_tokenizer(tokenizer, folder, strict=bool(plan.client_contexts))
    pipelines.write_plain(manifest)
    if plan.client_contexts:
        write_clients(pipelines, layouts[1:], manifest, run_opening(layout, opening), data, plan.soc)
    if chip is None:
        for part in layout.slices:
            write_graphs(layouts, part, folder)
        return plan
    qnn_version = write_binaries(layouts, folder, chip, plan.shared_weights)
    return plan.replace(qnn_version=qnn_version, npu_memory=memory_of(layouts[-1], folder, chip))


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
