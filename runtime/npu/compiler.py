"""Compile a bundle's graphs into context binaries for a chip."""

from pathlib import Path

from sparkport.runtime.backends.qnn import compiler_version, require_qnn
from sparkport.runtime.bundle.bundle import MANIFEST, Bundle, record_files, write_manifest
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.bundle.manifest import Binary
from sparkport.runtime.files import VALIDATION, check_writable, file_sha256, key_of, remove, replacing
from sparkport.runtime.locking import locked
from sparkport.runtime.npu.chips import Chip, check_model, check_runs
from sparkport.runtime.npu.fingerprints import compile_into, known_fingerprint
from sparkport.runtime.npu.loaders import read_loader, read_ports
from sparkport.runtime.npu.memory import graphs_to_load
from sparkport.runtime.progress import note, track


def check_bundle_runs(bundle: Bundle, chip: Chip) -> None:
    blocks = any(weight.block for part in bundle.manifest.slices for weight in part.quantised_weights.values())
    check_runs(chip, "w4a16" if blocks else bundle.settings.recipe, bundle.settings.kv_bits)
    check_model(chip, bundle.spec)


def compile_bundle(bundle: Bundle, chip: Chip) -> Bundle:
    """Add this chip's binaries, in place of any that it had. The manifest changes last, and all at once."""
    check_bundle_runs(bundle, chip)
    bundle.require_weights()
    require_qnn()
    check_writable(bundle.folder / MANIFEST)
    if chip.htp == 69 and not bundle.settings.pad_rows and bundle.settings.kv_bits:
        note(f"Warning: without pad_rows, the {chip.name} computes attention wrongly.")
    with locked(bundle.folder, f"Waiting for another process that is changing {bundle.folder}"):
        bundle = Bundle(bundle.folder)  # that process may have added a chip
        binaries = list[Binary]()
        for part in track(bundle.manifest.slices, f"Compiling for the {chip.name}"):
            graphs = bundle.graphs(part)
            for group in [graphs] if chip.shares_weights else [[graph] for graph in graphs]:
                binaries.append(_compile(bundle, part.name, group, chip))
        _enter(bundle, chip, binaries)
        bundle = Bundle(bundle.folder)
    graphs_to_load(bundle, chip)  # for its warning
    return bundle


def _compile(bundle: Bundle, slice_name: str, graphs: list[Graph], chip: Chip) -> Binary:
    qnn_version = str(compiler_version())
    key = key_of([(graph.path.name, graph.key) for graph in graphs], qnn_version, chip.vtcm_mb)[:8]
    name = Path("binaries", chip.key, f"{slice_name}-{key}")
    if not _is_whole(folder := bundle.folder / name, graphs, chip):
        with replacing(folder) as scratch:
            scratch.mkdir()
            compile_into(scratch, graphs, chip, chip.vtcm_mb)
            remove(folder)
    [file] = folder.glob("*.bin")
    return Binary(
        soc=chip.key,
        qnn_version=qnn_version,
        file=(name / file.name).as_posix(),
        shared=len(graphs) > 1,
        vtcm_mb=chip.vtcm_mb,
        graphs={graph.path.name: (name / graph.path.name).as_posix() for graph in graphs},
    )


def _is_whole(folder: Path, graphs: list[Graph], chip: Chip) -> bool:
    """Return whether an earlier run left this very binary, and its loaders."""
    known, binaries = known_fingerprint(graphs, chip, chip.vtcm_mb), list(folder.glob("*.bin"))
    if not known or [file_sha256(file) for file in binaries] != [known.sha256]:
        return False
    found = [read_loader(file) if (file := folder / graph.path.name).is_file() else None for graph in graphs]
    wanted = [(name, binaries[0].name, read_ports(graph.path)) for name, graph in zip(known.names, graphs, strict=True)]
    return [loader and (loader.name, loader.binary, loader.ports) for loader in found] == wanted


def _enter(bundle: Bundle, chip: Chip, binaries: list[Binary]) -> None:
    """Put the binaries in the manifest, and remove the chip's earlier ones."""
    manifest = bundle.manifest
    replaced = _files([binary for binary in manifest.binaries if binary.soc == chip.key])
    files = {name: record for name, record in manifest.files.items() if name not in replaced}
    manifest = manifest.replace(
        settings=manifest.settings.replace(soc=chip.key),
        binaries=(*(binary for binary in manifest.binaries if binary.soc != chip.key), *binaries),
        files=files | record_files(bundle.folder, _files(binaries)),
    )
    if manifest != bundle.manifest and (validation := bundle.folder / VALIDATION).exists():
        note(f"Removing {validation}, which is about the bundle as it was. Run `sparkport gate` again.")
        validation.unlink()
    write_manifest(bundle.folder, manifest)
    for folder in (bundle.folder / "binaries" / chip.key).iterdir():
        if not any((bundle.folder / binary.file).parent == folder for binary in binaries):
            remove(folder)


def _files(binaries: list[Binary]) -> list[str]:
    return [name for binary in binaries for name in (binary.file, *binary.graphs.values())]
