"""How much of the NPU's memory a model takes, as QNN counts it when it loads the graphs.

QNN assumes that no graph shares an input or output with another, so a cache counts once for each graph that reads it.
Each binary also needs working memory, for what its graphs spill out of on-chip memory.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, Settings
from sparkport.runtime.bundle.signature import Port
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record

PROCESS_BYTES = 3584 << 20
"""The bytes that one process may hold on the NPU."""


class NpuMemory(Record):
    """The NPU memory that a bundle needs, in bytes.

    `buffers` are the graphs' other inputs and outputs. `left_out` names the graphs that are not loaded.
    """

    soc: str
    weights: int
    cache: int
    buffers: int
    working: int = 0
    total: int
    limit: int = PROCESS_BYTES
    fits: bool
    left_out: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        """Say what to do about a model that does not fit."""
        room = self.limit - self.weights - self.buffers - self.working
        fix = f"That leaves {room >> 20} MiB for the cache: build with a shorter --context, --kv-bits 8, --draft 0, or"
        return (
            f"The whole model needs about {_gib(self.total)} on the NPU ({_gib(self.weights)} of weights, "
            f"{_gib(self.cache)} of KV cache, as QNN counts it for each graph), "
            f"and a process may hold about {_gib(self.limit)}. "
            f"{fix if room > 0 else 'Build with'} fewer bits a weight (--recipe w4a16), or take a smaller model."
        )


class Held(NamedTuple):
    """A context binary: the bytes of its weights, each graph's ports, and its loaders once it is compiled."""

    weights: int
    graphs: list[dict[str, Port]]
    loaders: list[Path]


def npu_memory(bundle: Bundle, chip: Chip) -> NpuMemory:
    """Count what generating needs. The sizes are those of the chip's binaries, where the bundle has them."""
    spec, settings, manifest = bundle.spec, bundle.settings, bundle.manifest
    compiled = {file: binary for binary in manifest.binaries if binary.soc == chip.key for file in binary.graphs}

    def count(keys: list[GraphKey]) -> NpuMemory:
        held: dict[str, Held] = {}
        for part in manifest.slices:
            own = sum(weight.bytes for weight in part.quantised_weights.values())
            own = own or _weight_bytes(spec, settings, part.layer_range, part.head)
            for file, signature in {part.graphs[key.name].file: bundle.signature(part, key) for key in keys}.items():
                binary = compiled.get(file)
                name = binary.file if binary else part.name if chip.shares_weights else file
                entry = held.setdefault(name, Held(manifest.files[name].bytes if binary else own, [], []))
                entry.graphs.append(signature.inputs | signature.outputs)
                entry.loaders.extend([bundle.folder / binary.graphs[file]] if binary else [])
        return add_up(chip, spec, settings, held.values())

    return _most_that_fits(chip, bundle.keys.values(), count)


def graphs_to_load(bundle: Bundle, chip: Chip) -> list[str]:
    """Return the names of the graphs that fit, and warn of those that do not."""
    memory = npu_memory(bundle, chip)
    if not memory.fits:
        note(f"Warning: the {chip.name} may not be able to generate with this bundle. {memory.advice}")
    elif memory.left_out:
        note(
            f"Warning: on the {chip.name} each graph holds the weights again, so generating leaves out "
            f"{', '.join(memory.left_out)} to stay within {_gib(PROCESS_BYTES)}. It is slower, and as accurate."
        )
    return [name for name in bundle.keys if name not in memory.left_out]


def too_large(spec: Spec, settings: Settings, slices: Sequence[tuple[range, bool]], chip: Chip) -> str | None:
    """Say why a bundle could not be held whole, before any weight is read. `slices` are (layers, head)."""

    def count(keys: list[GraphKey]) -> NpuMemory:
        held = []
        for layers, head in slices:
            distinct = keys if layers else {key.tokens: key for key in keys}.values()
            signatures = (settings.signature(spec, layers, head, key) for key in distinct)
            graphs = [signature.inputs | signature.outputs for signature in signatures]
            groups = [graphs] if chip.shares_weights else [[graph] for graph in graphs]
            held += [Held(_weight_bytes(spec, settings, layers, head), group, []) for group in groups]
        return add_up(chip, spec, settings, held)

    memory = _most_that_fits(chip, settings.graphs.values(), count)
    return None if memory.fits else memory.advice


def port_bytes(settings: Settings, ports: Mapping[str, Port]) -> tuple[int, int]:
    """Return the bytes of a graph's cache, which stays in its buffers, and of the ports that each run copies."""

    def width(port: Port) -> int:
        if port.role in ("state", "rows"):
            return 2 if port.tensor == "conv" or settings.recipe == "fp16" else 4
        return 1 if settings.kv_bits == 8 and port.tensor else 2

    sizes = {name: prod(port.shape) * width(port) for name, port in ports.items()}
    cache = sum(size for name, size in sizes.items() if ports[name].role in ("cache", "state"))
    return cache, sum(sizes.values()) - cache


def _most_that_fits(chip: Chip, keys: Iterable[GraphKey], count: Callable[[list[GraphKey]], NpuMemory]) -> NpuMemory:
    """Leave graphs out until the rest fit.

    Without shared weights, each graph holds them again. Only the longest decode graph is needed.
    """
    kept, left_out = sorted(keys, key=lambda key: (-key.context, key.tokens > 1, -key.tokens)), list[GraphKey]()
    while not (memory := count(kept)).fits and len(kept) > 1 and not chip.shares_weights:
        # A shorter context goes whole: with half of its graphs, the cache would move back and forth.
        shorter = [key for key in kept if key.context == kept[-1].context < kept[0].context]
        left_out = (shorter or kept[-1:]) + left_out
        kept = [key for key in kept if key not in left_out]
    return memory.replace(left_out=tuple(key.name for key in left_out))


def add_up(chip: Chip, spec: Spec, settings: Settings, binaries: Collection[Held]) -> NpuMemory:
    ports = [port_bytes(settings, graph) for binary in binaries for graph in binary.graphs]
    parts = {
        "weights": sum(binary.weights for binary in binaries),
        "cache": sum(cache for cache, _ in ports),
        "buffers": sum(others for _, others in ports),
        "working": sum(_working_bytes(spec, settings, binary) for binary in binaries),
    }
    total = sum(parts.values())
    return NpuMemory.model_validate(parts | {"soc": chip.key, "total": total, "fits": total <= PROCESS_BYTES})


def _working_bytes(spec: Spec, settings: Settings, binary: Held) -> int:
    """Return the compiler's figure, or else an estimate that was fitted to it: see docs/devices.md."""
    if binary.loaders:
        from sparkport.runtime.npu.loaders import read_loader  # a device needs no onnx

        if known := [x.working_bytes for x in map(read_loader, binary.loaders) if x and x.working_bytes is not None]:
            return max(known)

    def estimate(ports: Mapping[str, Port]) -> int:
        one_layer = 2 * max(port_bytes(settings, {name: port})[0] for name, port in ports.items())
        scores = spec.heads * max((prod(port.shape) for port in ports.values() if port.role == "mask"), default=0)
        return one_layer // 6 if ports["x"].shape[1] == 1 else 4 * one_layer + scores

    return max(map(estimate, binary.graphs))


def _weight_bytes(spec: Spec, settings: Settings, layers: range, head: bool) -> int:
    """Return the weights' size on the NPU, where floats run as fp16. Scales are not counted."""
    bits = 16 if settings.kv_bits is None else 4 if settings.recipe.startswith("w4") else 8
    head_bits = 8 if settings.recipe == "w4a16" else bits
    body = sum(prod(shape) for layer in layers for shape in spec.layer_shapes(layer).values())
    return (body * bits + head * sum(map(prod, spec.head_shapes().values())) * head_bits) // 8


def _gib(count: int) -> str:
    return f"{count / (1 << 30):.2f} GiB"
