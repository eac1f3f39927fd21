"""How much of the NPU's memory a model takes, counted from its sizes. The graphs' working memory is not counted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, Settings, Slice
from sparkport.runtime.bundle.signature import Port
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.npu.chips import Chip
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
        weights, ports = dict[str, int](), list[tuple[str, GraphKey, Mapping[str, Port]]]()
        for part, key in ((part, key) for part in manifest.slices for key in keys if key.name in part.graphs):
            graph = part.graphs[key.name]
            ports.append((part.name, key, graph.inputs | graph.outputs))
            if binary := binaries.get(graph.file):
                weights[binary] = manifest.files[binary].bytes
            else:
                weights[part.name if chip.shares_weights else graph.file] = own_bytes(part)
        return _add_up(chip, settings, sum(weights.values()), ports)

    return _most_that_fits(chip, bundle.keys.values(), count)


def too_large(spec: Spec, settings: Settings, chip: Chip) -> str | None:
    """Why a bundle of these settings could not be held whole, and what to do; known before any weight is read."""
    layers, head = settings.layer_range, settings.head

    def count(keys: list[GraphKey]) -> NpuMemory:
        signatures = {key: settings.signature(spec, layers, head, key) for key in keys}
        ports = [("", key, signature.inputs() | signature.outputs()) for key, signature in signatures.items()]
        copies = 1 if chip.shares_weights else len(keys)
        return _add_up(chip, settings, copies * _weight_bytes(spec, settings, layers, head), ports)

    memory = _most_that_fits(chip, settings.graphs.values(), count)
    return None if memory.fits else memory.advice


def port_bytes(settings: Settings, ports: Mapping[str, Port]) -> tuple[int, int]:
    """The bytes of a graph's cache, which stays in its buffers, and of the rest, which is copied on every run."""
    sizes = {
        name: prod(port.shape) * (1 if settings.kv_bits == 8 and port.stage.endswith("_cache") else 2)
        for name, port in ports.items()
    }
    cache = sum(size for name, size in sizes.items() if "_cache_" in name)
    return cache, sum(sizes.values()) - cache


def _most_that_fits(chip: Chip, keys: Iterable[GraphKey], count: Callable[[list[GraphKey]], NpuMemory]) -> NpuMemory:
    """Without shared weights each graph costs them again. Only the longest decode graph is needed."""
    worth = sorted(keys, key=lambda key: (-key.context, key.tokens > 1, -key.tokens))
    kept = len(worth)
    while not (memory := count(worth[:kept])).fits and kept > 1 and not chip.shares_weights:
        kept -= 1
    return memory.replace(left_out=tuple(key.name for key in worth[kept:]))


def _add_up(
    chip: Chip, settings: Settings, weights: int, ports: Sequence[tuple[str, GraphKey, Mapping[str, Port]]]
) -> NpuMemory:
    """`ports` are those of each graph, with its slice's name. The graphs of one context use one cache."""
    sizes = [((name, key.context), *port_bytes(settings, graph)) for name, key, graph in ports]
    cache, buffers = sum({owner: size for owner, size, _ in sizes}.values()), sum(size for *_, size in sizes)
    total = weights + cache + buffers
    return NpuMemory(
        soc=chip.key, weights=weights, cache=cache, buffers=buffers, total=total, fits=total <= PROCESS_BYTES
    )


def _weight_bytes(spec: Spec, settings: Settings, layers: range, head: bool) -> int:
    """Floats run as fp16, and a 4-bit recipe is counted with an 8-bit head."""
    bits = 16 if settings.kv_bits is None else 4 if settings.recipe.startswith("w4") else 8
    body = sum(prod(shape) for layer in layers for shape in spec.layer_shapes(layer).values())
    return (body * bits + head * sum(map(prod, spec.head_shapes().values())) * max(bits, 8)) // 8


def _gib(count: int) -> str:
    return f"{count / (1 << 30):.2f} GiB"
