"""Compile a bundle's graphs into context binaries for a chip."""

from pathlib import Path

from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest
from sparkport.runtime.bundle.manifest import Binary, Slice
from sparkport.runtime.files import key_of, remove, replacing
from sparkport.runtime.npu.chips import Chip, check_runs
from sparkport.runtime.progress import note, track


def check_bundle_runs(bundle: Bundle, chip: Chip) -> None:
    blocks = any(weight.block for part in bundle.manifest.slices for weight in part.quantised_weights.values())
    check_runs(chip, "w4a16" if blocks else bundle.settings.recipe, bundle.settings.kv_bits)


def compile_bundle(bundle: Bundle, chip: Chip) -> Bundle:
    """Add this chip's binaries, in place of any that it had. The manifest changes last, and all at once."""
    check_bundle_runs(bundle, chip)
    manifest, binaries = bundle.manifest, list[Binary]()
    if chip.htp == 69 and not bundle.settings.pad_rows and bundle.settings.kv_bits:
        note(f"Warning: without pad_rows, the {chip.name} computes attention wrongly.")
    for part in track(manifest.slices, f"Compiling for the {chip.name}"):
        binaries += _compile_slice(bundle, part, chip)
    replaced = _files([binary for binary in manifest.binaries if binary.soc == chip.key])
    files = {name: record for name, record in manifest.files.items() if name not in replaced}
    manifest = manifest.replace(
        settings=manifest.settings.replace(soc=chip.key),
        binaries=(*(binary for binary in manifest.binaries if binary.soc != chip.key), *binaries),
        files=files | record_files(bundle.folder, _files(binaries)),
    )
    write_manifest(bundle.folder, manifest)
    for folder in (bundle.folder / "binaries" / chip.key).iterdir():
        if not any((bundle.folder / binary.file).parent == folder for binary in binaries):
            remove(folder)
    return Bundle(bundle.folder)


def _compile_slice(bundle: Bundle, part: Slice, chip: Chip) -> list[Binary]:
    graphs = bundle.graphs(part)
    binaries = []
    for group in [graphs] if chip.shares_weights else [[graph] for graph in graphs]:
        # A process for each, since the compiler keeps its memory and the state of a shared context.
        with QnnBackend(chip, compile_only=True) as backend:
            qnn_version = str(backend.device.qnn_version)
            key = key_of([graph.key for graph in group], qnn_version)[:8]
            folder = Path("binaries", chip.key, f"{part.name}-{key}")
            if not (bundle.folder / folder).exists():
                with replacing(bundle.folder / folder) as scratch:
                    scratch.mkdir()
                    backend.compile([g.path for g in group], [scratch / g.path.name for g in group], chip)
        [file] = (bundle.folder / folder).glob("*.bin")
        loaders = {graph.path.name: (folder / graph.path.name).as_posix() for graph in group}
        binaries.append(
            Binary(
                soc=chip.key,
                qnn_version=qnn_version,
                file=(folder / file.name).as_posix(),
                shared=len(group) > 1,
                graphs=loaders,
            )
        )
    return binaries


def _files(binaries: list[Binary]) -> list[str]:
    return [name for binary in binaries for name in (binary.file, *binary.graphs.values())]
