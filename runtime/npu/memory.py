"""How much of the NPU's memory a model takes, counted from its sizes. The graphs' working memory is not counted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, Settings, Slice
from sparkport.runtime.bundle.signature import Port
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record

PROCESS_BYTES = 3584 << 20
"""What one process may hold on the NPU."""


class NpuMemory(Record):
    """In bytes. `buffers` are the graphs' other inputs and outputs. `left_out` are graphs that it does not load."""

    soc: str
    weights: int
    cache: int
    buffers: int
    total: int
    limit: int = PROCESS_BYTES
    fits: bool
    left_out: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        """For one that does not fit."""
        room = self.limit - self.weights - self.buffers
        fix = f"That leaves {room >> 20} MiB for the cache: build with a shorter --context, --kv-bits 8, or"
        return (
            f"The whole model needs about {_gib(self.total)} on the NPU ({_gib(self.weights)} of weights, "
            f"{_gib(self.cache)} of KV cache), and a process may hold about {_gib(self.limit)}. "
            f"{fix if room > 0 else 'Build with'} fewer bits a weight (--recipe w4a16), or take a smaller model."
        )


def npu_memory(bundle: Bundle, chip: Chip) -> NpuMemory:
    """While it generates. The weights count as the chip's binaries, where the bundle has them."""
    spec, settings, manifest = bundle.spec, bundle.settings, bundle.manifest
    binaries = {file: b.file for b in manifest.binaries if b.soc == chip.key for file in b.graphs}

    def own_bytes(part: Slice) -> int:
        quantised = sum(weight.bytes for weight in part.quantised_weights.values())
        return quantised or _weight_bytes(spec, settings, part.layer_range, part.head)

    def count(keys: list[GraphKey]) -> NpuMemory:
        graphs = {
            part.graphs[key.name].file: (part, bundle.signature(part, key)) for part in manifest.slices for key in keys
        }
        weights = {}
        for file, (part, _) in graphs.items():
            if binary := binaries.get(file):
                weights[binary] = manifest.files[binary].bytes
            else:
                weights[part.name if chip.shares_weights else file] = own_bytes(part)
        ports = [signature.inputs | signature.outputs for _, signature in graphs.values()]
        return _add_up(chip, settings, sum(weights.values()), ports)

    return _most_that_fits(chip, bundle.keys.values(), count)


def graphs_to_load(bundle: Bundle, chip: Chip) -> list[str]:
    """The names of those that fit. It warns of what does not."""
    memory = npu_memory(bundle, chip)
    if not memory.fits:
        note(f"Warning: the {chip.name} may not be able to generate with this bundle. {memory.advice}")
    elif memory.left_out:
        note(
            f"Warning: on the {chip.name} each graph holds the weights again, so generating leaves out "
            f"{', '.join(memory.left_out)} to stay within {_gib(PROCESS_BYTES)}. It is slower, and as accurate."
        )
    return [name for name in bundle.keys if name not in memory.left_out]


def too_large(spec: Spec, settings: Settings, chip: Chip) -> str | None:
    """Why a bundle of these settings could not be held whole, and what to do; known before any weight is read."""
    layers, head = settings.layer_range, settings.head

    def count(keys: list[GraphKey]) -> NpuMemory:
        signatures = (settings.signature(spec, layers, head, key) for key in keys)
        ports = [signature.inputs | signature.outputs for signature in signatures]
        copies = 1 if chip.shares_weights else len(keys)
        return _add_up(chip, settings, copies * _weight_bytes(spec, settings, layers, head), ports)

    memory = _most_that_fits(chip, settings.graphs.values(), count)
    return None if memory.fits else memory.advice


def port_bytes(settings: Settings, ports: Mapping[str, Port]) -> tuple[int, int]:
    """The bytes of a graph's cache, which stays in its buffers, and of the rest, which is copied on every run."""
    sizes = {
        name: prod(port.shape) * (1 if settings.kv_bits == 8 and port.tensor else 2) for name, port in ports.items()
    }
    cache = sum(size for name, size in sizes.items() if ports[name].role == "cache")
    return cache, sum(sizes.values()) - cache


def _most_that_fits(chip: Chip, keys: Iterable[GraphKey], count: Callable[[list[GraphKey]], NpuMemory]) -> NpuMemory:
    """Without shared weights each graph costs them again. Only the longest decode graph is needed."""
    kept, left_out = sorted(keys, key=lambda key: (-key.context, key.tokens > 1, -key.tokens)), list[GraphKey]()
    while not (memory := count(kept)).fits and len(kept) > 1 and not chip.shares_weights:
        # A shorter context goes whole: with half of its graphs, the cache would move back and forth.
        shorter = [key for key in kept if key.context == kept[-1].context < kept[0].context]
        left_out = (shorter or kept[-1:]) + left_out
        kept = [key for key in kept if key not in left_out]
    return memory.replace(left_out=tuple(key.name for key in left_out))


def _add_up(chip: Chip, settings: Settings, weights: int, graphs: Sequence[Mapping[str, Port]]) -> NpuMemory:
    """Graphs that take a layer's cache in the same shape use one array."""
    caches = {(p.stage, p.shape): p for ports in graphs for p in ports.values() if p.role == "cache"}
    cache = sum(port_bytes(settings, {port.name: port})[0] for port in caches.values())
    buffers = sum(port_bytes(settings, ports)[1] for ports in graphs)
    total = weights + cache + buffers
    return NpuMemory(
        soc=chip.key, weights=weights, cache=cache, buffers=buffers, total=total, fits=total <= PROCESS_BYTES
    )


def _weight_bytes(spec: Spec, settings: Settings, layers: range, head: bool) -> int:
    """Floats run as fp16. Scales are not counted."""
    bits = 16 if settings.kv_bits is None else 4 if settings.recipe.startswith("w4") else 8
    head_bits = 8 if settings.recipe == "w4a16" else bits
    body = sum(prod(shape) for layer in layers for shape in spec.layer_shapes(layer).values())
    return (body * bits + head * sum(map(prod, spec.head_shapes().values())) * head_bits) // 8


def _gib(count: int) -> str:
    return f"{count / (1 << 30):.2f} GiB"
