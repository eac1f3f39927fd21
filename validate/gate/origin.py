"""Find the bundle that a package was made from, and give a cut-down bundle back the graphs that it left out."""

import shutil
from pathlib import Path

from sparkport.export.genai.record import PackageRecord, graphs_key, remembered_bundle
from sparkport.runtime.bundle.bundle import Bundle, is_bundle, write_manifest
from sparkport.runtime.errors import SparkportError


def find_origin(record: PackageRecord, folder: Path | None) -> Bundle | None:
    """Return the bundle at `folder`, or else the one that this machine remembers, if that is still there."""
    place = folder or remembered_bundle(record.bundle_sha256)
    if place is None or not (folder or is_bundle(place)):
        return None
    if graphs_key(bundle := Bundle(place)) == record.graphs_key:
        bundle.require_weights()
        return bundle
    if folder:
        raise SparkportError(f"{folder} is not the bundle that this package was made from. Pass that one as --source.")
    return None


def restored(cut: Bundle, origin: Bundle, folder: Path) -> Bundle:
    """Copy all that `cut` ships into `folder`, and add from `origin` only what it left out."""
    manifest = cut.manifest
    for name in manifest.files | manifest.left_out:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(cut.folder / name if name in manifest.files else origin.path(name), folder / name)
    whole = manifest.replace(source=origin.manifest.source, files=manifest.files | manifest.left_out, left_out={})
    write_manifest(folder, whole)
    return Bundle(folder)
