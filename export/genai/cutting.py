"""A bundle cut down to what one chip, or the CPU, needs."""

import shutil
from pathlib import Path

from sparkport.export.genai.record import without_paths
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.compiler import compile_bundle


def cut_bundle(bundle: Bundle, whole: Manifest, folder: Path, chip: Chip | None) -> Manifest:
    """Copy what the chip needs into `folder`.

    `whole` is the bundle's manifest with the tables that are already there.
    """
    binaries = tuple(b for b in whole.binaries if chip and (b.soc, b.vtcm_mb) == (chip.key, chip.vtcm_mb))
    graphs = {name: whole.files[name] for part in whole.slices for name in part.files if name != part.tables}
    table = record_files(folder, sorted(file.name for file in folder.iterdir()))
    left_out = graphs if binaries else {}
    others = (name for b in whole.binaries if b not in binaries for name in (b.file, *b.graphs.values()))
    dropped = {*left_out, *table, *others}
    copied = {name: record for name, record in whole.files.items() if name not in dropped}
    for name in copied:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.path(name), folder / name)
    manifest = whole.replace(
        source=without_paths(whole.source),
        settings=whole.settings.replace(soc=chip and chip.key),
        binaries=binaries,
        files=copied | table,
        left_out=left_out,
    )
    write_manifest(folder, manifest)
    if chip and not binaries:
        manifest = compile_bundle(Bundle(folder), chip).manifest
        kept = {name: record for name, record in manifest.files.items() if name not in graphs}
        manifest = manifest.replace(files=kept, left_out=graphs)
        write_manifest(folder, manifest)
        for name in graphs:
            (folder / name).unlink()
    return manifest
