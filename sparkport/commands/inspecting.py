from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show, size

if TYPE_CHECKING:
    from sparkport.api.inspecting import Info


@command("info")
def info(folder: o.BundleOrPackage, json: o.Json = False) -> None:
    """Say what a bundle or a package is, how it was made, and whether it was gated."""
    found = api.info(folder)
    facts = [*_origin(found), *_making(found), *_footprint(found), *_gate(found)]
    show(found, [f"{heading:<13}{text}" for heading, text in facts], json)


def _origin(found: "Info") -> Iterator[tuple[str, str]]:
    source = found.source
    remarks = {
        "with random weights": source.random,
        f"from {source.model or source.weights or source.config}": True,
        f"revision {source.revision}": source.revision,
        f"adapter {source.adapter}": source.adapter,
        f"already quantised ({source.quantised})": source.quantised,
        f"hash {source.sha256[:12]}": True,
    }
    yield "Folder", f"{found.folder}: a {found.kind}, hash {found.sha256[:12]}"
    yield "Source", _joined(source.name, remarks)


def _making(found: "Info") -> Iterator[tuple[str, str]]:
    settings = found.settings
    formats = {
        f"{found.bits_per_weight or 0:.2f} bits a weight in the layers": found.bits_per_weight,
        f"{settings.kv_bits}-bit KV cache": settings.kv_bits,
    }
    yield "Recipe", _joined(settings.recipe, formats)
    layers = f"layers {settings.layers[0]}:{settings.layers[1]}{' and the head' * settings.head}"
    context = f"context {settings.context:,} tokens"
    yield "Shape", f"{layers}, {context}, cache layout {settings.cache_layout}, GELU {settings.gelu}"
    yield "Graphs", "tokens a pass: " + ", ".join(f"{name} {key.tokens}" for name, key in settings.graphs.items())
    if calibration := found.calibration:
        yield "Calibration", f"{calibration.tokens:,} tokens ({calibration.source}){', --quick' * calibration.quick}"
        yield "Methods", ", ".join(settings.methods) or "none"
        yield from (("", note) for note in calibration.notes)


def _footprint(found: "Info") -> Iterator[tuple[str, str]]:
    yield "Size", size(found.bytes)
    yield from (("", f"{size(count):>10}  {kind}") for kind, count in found.sizes.items())
    chips = ", ".join(f"{soc} (QNN {version})" for soc, version in found.chips.items())
    yield "Chips", chips or ("none yet: run sparkport compile" if found.kind == "bundle" else "none: it is for the CPU")
    for memory in found.npu_memory:
        parts = f"weights {size(memory.weights)}, KV cache {size(memory.cache)}, buffers {size(memory.buffers)}"
        parts += f", working memory {size(memory.working)}"
        yield "NPU memory", f"about {size(memory.total)} of {size(memory.limit)} on the {memory.soc}: {parts}"
        if memory.left_out:
            yield "", f"To fit, it does not load these graphs: {', '.join(memory.left_out)}."
        if not memory.fits:
            yield "", memory.advice
    if found.decode_cycles:
        yield "Decode", f"{found.decode_cycles:,} cycles a token, estimated"


def _gate(found: "Info") -> Iterator[tuple[str, str]]:
    yield "Gate", f"{found.verdict.status.capitalize()}. {found.verdict.reason}"
    yield from (("Not checked", gap) for gap in found.verdict.not_checked)
    if found.bundle_verdict:
        yield "Its bundle", found.bundle_verdict


def _joined(first: str, remarks: Mapping[str, object]) -> str:
    return ", ".join([first, *(remark for remark, holds in remarks.items() if holds)])
