"""Which of a bundle's graphs genai runs, and the names by which it binds their ports to one another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, Slice
from sparkport.runtime.bundle.signature import Geometry, Port
from sparkport.runtime.bundle.spec import Kind
from sparkport.runtime.errors import SparkportError


@dataclass(frozen=True, eq=False)
class Cache:
    """A buffer that genai allocates: a layer's keys or values."""

    name: str
    stage: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    part: Slice

    @property
    def past(self) -> str:
        return f"past.{self.name}"

    @property
    def present(self) -> str:
        return f"present.{self.name}"


def of_step(stage: str) -> str:
    """Return the name of a layer's values for the step's own tokens, such as its new keys."""
    return f"step.{stage}"


def of_sequence(stage: str) -> str:
    """Return the name of a part of a recurrent state, which the host's stages hand on from step to step."""
    return f"state.{stage}"


class PackageLayout:
    """The graphs that one genai config runs, with the names of their ports and caches.

    Every cache is driven as a ring. Attention does not care in which slot a key is, so that suits `roll` too.
    """

    def __init__(self, bundle: Bundle, context: int | None = None, within: "PackageLayout | None" = None) -> None:
        """Lay out the plain config; or, `within` that one, the clients' config for a context."""
        self.bundle, self.spec, self.slices = bundle, bundle.spec, bundle.manifest.slices
        self.context = context or bundle.settings.context
        self.plain: PackageLayout = within or self
        keys = {key.role: key for key in bundle.keys.values() if key.context == self.context}
        if not keys:
            contexts = ", ".join(map(str, sorted({key.context for key in bundle.keys.values()})))
            raise SparkportError(f"{bundle.folder} has no graphs for a context of {context}. Choose from: {contexts}.")
        if "prefill" not in keys or self.slices[-1].layer_range:
            # With a window of one token, genai crashes on a prompt of one token.
            raise SparkportError(
                f"genai needs prefill graphs, and {bundle.folder} has only decode graphs. "
                "Make the bundle with `sparkport build`, or use --format bundle."
            )
        self.decode = keys["decode"]
        self.keys = self.prompt, self.token = keys["prefill"], keys.get("draft", self.decode) if within else self.decode
        self.caches = list(self._caches())
        matrices = [port for part in self.slices for port in bundle.signature(part).ports("state", tensor="state")]
        self.matrices = {port.stage: f"{index}.recurrent_state" for index, port in enumerate(matrices)}
        """The buffer of each delta layer's state, by its stage."""

    def for_clients(self, contexts: Sequence[int]) -> list["PackageLayout"]:
        return [PackageLayout(self.bundle, context, self) for context in contexts]

    def label(self, key: GraphKey) -> str:
        """Name a kind of step in the names of files."""
        return key.role if self.context == self.plain.context else f"{key.role}_{self.context}"

    def ring(self, kind: Kind) -> int:
        """Count the slots that are in use."""
        return Geometry(self.spec, self.context, "ring").slots(kind)

    def unused_slots(self, kind: Kind) -> int:
        """Return the number of slots before the ring. A rolling graph drops its first slot unread."""
        return Geometry(self.spec, self.context, self.bundle.settings.cache_layout).slots(kind) - self.ring(kind)

    def comes_rolled(self, port: Port, key: GraphKey) -> bool:
        """Return whether a cache's new entry comes as the last of a whole window."""
        return port.kind is not None and self.bundle.geometry.drops_oldest(port.kind, key.tokens)

    def keys_of(self, part: Slice) -> tuple[GraphKey, ...]:
        """Return the graphs that a slice runs. The head takes only the last token of a prompt."""
        return self.keys if part.layer_range else tuple(dict.fromkeys((self.decode, self.token)))

    def slice_of(self, port: Port) -> Slice:
        return next(part for part in self.slices if port.layer in part.layer_range)

    def ports(self, part: Slice, key: GraphKey) -> dict[str, Port]:
        signature = self.bundle.signature(part, key)
        return signature.inputs | signature.outputs

    def names(self, part: Slice, key: GraphKey) -> dict[str, str]:
        """Return the package's name for each port. The bundle numbers layers by slice, and genai across the model."""
        names, caches = {}, {cache.stage: cache for cache in self.caches}
        for name, port in self.ports(part, key).items():
            if port.role == "cache":
                names[name] = caches[port.stage].past
            elif port.role == "state":
                names[name] = f"past.{self.matrices[port.stage]}" if port.tensor == "state" else of_sequence(port.stage)
            elif port.role == "shared" and self.comes_rolled(port, key):
                names[name] = f"last.{port.stage}"
            else:
                names[name] = name if port.layer is None else of_step(port.stage)
        return names

    def _caches(self) -> Iterator[Cache]:
        """Yield the buffers that genai allocates.

        It has keys and values of one length, and recurrent states of one shape, so sliding windows are declared as
        recurrent states.
        """
        owned = [
            (part, port)
            for part in self.slices
            for port in self.bundle.signature(part, self.token).ports("cache")
            if port.layer in part.layer_range
        ]
        recurrent, states = _recurrent_shape({port.shape for _, port in owned}), count()
        # A shorter context keeps the names of the longest, since one config may load the graphs of both.
        named = {} if self.plain is self else {cache.stage: cache.name for cache in self.plain.caches}
        for part, port in owned:
            assert port.kind
            side = "key" if port.tensor == "k" else "value"
            name = f"{next(states)}.recurrent_state" if port.shape == recurrent else f"{port.layer}.{side}"
            dtype = self.bundle.encoding(part, port.stage).dtype
            yield Cache(named.get(port.stage, name), port.stage, port.kind, port.shape, dtype, part)


def _recurrent_shape(shapes: set[tuple[int, ...]]) -> tuple[int, ...] | None:
    for apart in [None, *sorted(shapes, key=lambda shape: shape[2])]:
        if len({shape[2] for shape in shapes - {apart}}) == 1:
            return apart
    raise SparkportError(
        f"onnxruntime-genai cannot hold caches of all these shapes: {', '.join(map(str, sorted(shapes)))}. "
        "Use --format bundle."
    )
