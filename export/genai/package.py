"""A package on disk, opened for the commands that take a bundle or a package."""

from functools import cached_property
from pathlib import Path

from sparkport.export.genai.record import RECORD, PackageRecord, is_genai_package, read_record
from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Device
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.package.model import PackageModel


class Package(Bundle):
    """A package that describes its model as a bundle does, but has no slices for sparkport's own runtime."""

    def __init__(self, folder: str | Path) -> None:
        self.record = record = read_record(folder := Path(folder).expanduser().resolve())
        manifest = Manifest.model_construct(
            format_version=record.bundle_format_version,
            settings=record.shipped_settings,
            tokenizer="tokenizer.json" if "tokenizer.json" in record.files else None,
            slices=(),
            **{name: getattr(record, name) for name in ("source", "spec", "chat", "calibration", "files")},
        )
        super().__init__(folder, manifest)

    @cached_property
    def sha256(self) -> str:
        return file_sha256(self.folder / RECORD)

    def require_client(self) -> None:
        if not self.record.client_contexts:
            raise SparkportError(
                f"{self.folder} has no client, so sparkport cannot run it. Build and package its bundle again."
            )

    def load(self, backend: str, soc: str | None) -> PackageModel:
        record = self.record
        self.require_client()
        check_backend(self.folder, record, backend, soc)
        with open_backend(backend, soc or record.soc) as running:
            device = running.device
        if (record.soc or device.soc) and not runs_binaries(record, device):
            there = "--backend qnn on that chip" if record.soc else "--backend cpu"
            raise SparkportError(
                f"{self.folder} is for {record.soc or 'the CPU'}, and this back end cannot load it. Use {there}, or "
                "make a package for this machine: with --cpu, or with --no-share-weights for the emulator."
            )
        for name in record.files:
            self.path(name)  # genai would run a damaged file without a word
        return PackageModel(self, self.folder, device)


def open_folder(folder: str | Path) -> Bundle:
    """Open a bundle, or a package for genai."""
    return Package(folder) if is_genai_package(Path(folder).expanduser()) else Bundle(folder)


def check_backend(folder: Path, record: PackageRecord, backend: str, soc: str | None) -> None:
    if backend not in ("cpu", "qnn"):
        raise SparkportError(f"genai runs on this machine, not at {backend}. Use --backend cpu or qnn, on the device.")
    if soc and record.soc and find_chip(soc).key != record.soc:
        raise SparkportError(f"{folder} is for {record.soc}, not {soc}. Leave out --soc, or package for that chip.")


def runs_binaries(record: PackageRecord, device: Device) -> bool:
    """Return whether the device can load the package's own context binaries."""
    if record.soc is None or device.soc is None or find_chip(device.soc).key != record.soc:
        return False
    return device.where == "hardware" or (not record.shared_weights and device.qnn_version == record.qnn_version)
