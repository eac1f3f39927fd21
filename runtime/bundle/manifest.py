"""The schema of a bundle's manifest.json."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from sparkport.runtime.bundle.encoding import Encoding
from sparkport.runtime.bundle.signature import CacheLayout, Geometry, Signature
from sparkport.runtime.bundle.spec import MAX_CONTEXT, Spec
from sparkport.runtime.language.tokenizer import ChatFormat
from sparkport.runtime.schema import Record

FORMAT = "sparkport-bundle"
VERSION = 3
MAX_CHUNK = 4096

Gelu = Literal["exact", "tanh", "sigmoid"]
RecipeName = Literal["w8a16", "w4a16", "w4a16-fast", "fp16", "fp32"]
Role = Literal["decode", "draft", "prefill"]


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or set(name) & set("\\:\0"):
        raise ValueError(f"{name!r} points outside the bundle's folder")
    return name


FileName = Annotated[str, AfterValidator(_inside)]
Tokens = Annotated[int, Field(ge=2, le=MAX_CHUNK)]


class Provenance(Record):
    """The origin of a bundle's checkpoint. `sha256` covers its spec and the tensors that the bundle was made from."""

    name: str
    model: str | None = None
    config: str | None = None
    weights: str | None = None
    revision: str | None = None
    adapter: str | None = None
    sha256: str
    random: bool = False
    quantised: str | None = None


class GraphKey(NamedTuple):
    """The key of one of a slice's graphs, which takes `tokens` new tokens after up to `context` cached ones."""

    tokens: int
    context: int
    role: Role
    name: str


class Settings(Record):
    layers: tuple[int, int]
    head: bool
    context: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] = 1024
    cache_layout: CacheLayout = "auto"
    gelu: Gelu = "exact"
    recipe: RecipeName = "fp32"
    kv_bits: Literal[8, 16] | None = None
    chunk: Tokens | None = None
    draft: Tokens | None = None
    soc: str | None = None
    methods: tuple[str, ...] = ()
    pad_rows: bool = False
    centre_keys: bool = False
    shorter_contexts: tuple[Annotated[int, Field(ge=1)], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        """Migrate format 1, which listed `pad_rows` among the methods."""
        if isinstance(fields, dict) and isinstance(methods := fields.get("methods"), list) and "pad_rows" in methods:
            return fields | {"methods": [method for method in methods if method != "pad_rows"], "pad_rows": True}
        return fields

    @property
    def layer_range(self) -> range:
        return range(*self.layers)

    def whole(self, spec: Spec) -> bool:
        """Return whether a bundle of these settings goes from tokens to logits."""
        return self.head and self.layers == (0, spec.layers)

    @property
    def graphs(self) -> dict[str, GraphKey]:
        """The graphs' keys by name: the shortest context first, and the narrowest first within each."""
        widths: dict[Role, int | None] = {"decode": 1, "draft": self.draft, "prefill": self.chunk}
        keys = [
            GraphKey(tokens, context, role, role if context == self.context else f"{role}_{context}")
            for context in (*self.shorter_contexts, self.context)
            for role, tokens in widths.items()
            if tokens
        ]
        return {key.name: key for key in keys}

    def signature(self, spec: Spec, layers: range, head: bool, key: GraphKey) -> Signature:
        return Signature(Geometry(spec, key.context, self.cache_layout), layers, head, key.tokens)


class PortEntry(Record):
    stage: str
    shape: tuple[int, ...]


class GraphEntry(Record):
    """A graph's file and ports, written out for other hosts. sparkport's own host reads the `Signature`."""

    file: FileName
    inputs: dict[str, PortEntry]
    outputs: dict[str, PortEntry]

    @classmethod
    def of(cls, file: str, signature: Signature) -> Self:
        inputs, outputs = (
            {name: PortEntry(stage=port.stage, shape=port.shape) for name, port in ports.items()}
            for ports in (signature.inputs, signature.outputs)
        )
        return cls(file=file, inputs=inputs, outputs=outputs)


class WeightFormat(Record):
    bits: Literal[4, 8]
    block: int | None = None
    elements: int
    bytes: int
    sensitivity: float | None = None


class Slice(Record):
    name: Annotated[str, Field(pattern=r"^\w+$")]
    layers: tuple[int, int]
    head: bool
    graphs: dict[str, GraphEntry]
    weights: FileName
    tables: FileName | None = None
    encodings: dict[str, Encoding] = {}
    bases: dict[str, dict[Literal["offset", "scale", "order", "outer", "inner"], str]] = {}
    quantised_weights: dict[str, WeightFormat] = {}
    snr_db: float | None = None

    @property
    def layer_range(self) -> range:
        return range(*self.layers)

    @property
    def files(self) -> list[str]:
        return [
            self.weights,
            *([self.tables] if self.tables else []),
            *dict.fromkeys(g.file for g in self.graphs.values()),
        ]


class Embedding(Record):
    """A table with a row for each token.

    An int8 table's rows are multiplied by `scales`, a file of one float32 a row.
    """

    file: FileName
    dtype: Literal["bfloat16", "float16", "float32", "int8"]
    scales: FileName | None = None

    @model_validator(mode="after")
    def _scaled(self) -> Self:
        if (self.dtype == "int8") != bool(self.scales):
            raise ValueError("only an int8 table has scales, and it needs them")
        return self

    @property
    def files(self) -> list[str]:
        return [self.file, *([self.scales] if self.scales else [])]


class Calibration(Record):
    """A record of a bundle's calibration. `passages` are short hashes by which `eval` recognises its text."""

    source: str
    tokens: int
    quick: bool = False
    passages: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class SecondTokens(Record):
    """The `tried` tokens that clip when they come second. If `only` is set, all tokens outside it are refused."""

    tried: int
    clipping: tuple[int, ...]
    only: tuple[int, ...] | None = None

    def allows(self, token: int) -> bool:
        return token not in self.clipping if self.only is None else token in self.only


class Binary(Record):
    """A context binary, and for each graph in it the small ONNX file that loads it."""

    soc: str
    qnn_version: str
    file: FileName
    shared: bool
    vtcm_mb: int = 4
    graphs: dict[FileName, FileName]


class FileRecord(Record):
    sha256: str
    bytes: int


class Manifest(Record):
    format: Literal["sparkport-bundle"] = "sparkport-bundle"
    format_version: int = VERSION
    source: Provenance
    spec: Spec
    settings: Settings
    decode_graphs: tuple[FileName, ...]
    slices: Annotated[tuple[Slice, ...], Field(min_length=1)]
    embedding: Embedding | None = None
    tokenizer: FileName | None = None
    chat: ChatFormat = ChatFormat()
    head_table: Embedding | None = None
    """The unrounded head, with which the host scores a 4-bit head's best candidates again."""
    side_table: Embedding | None = None
    side_weights: FileName | None = None
    first_token: int | None = None
    second_tokens: SecondTokens | None = None
    """Only bundles of releases 0.1.0 and 0.2.0 have these two; see `runtime/legacy`."""
    calibration: Calibration | None = None
    binaries: tuple[Binary, ...] = ()
    files: dict[FileName, FileRecord]
    left_out: dict[FileName, FileRecord] = {}
    """The weights and ONNX graphs of a bundle that was cut down to one chip's binaries."""

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.spec, self.settings.context, self.settings.cache_layout)

    @property
    def whole(self) -> bool:
        return self.settings.whole(self.spec)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        start, stop = self.settings.layers
        if not 0 <= start < stop <= self.spec.layers:
            raise ValueError(f"layers {start}:{stop} are not within the model's {self.spec.layers}")
        edges = [start, *(part.layers[1] for part in self.slices)]
        if [part.layers[0] for part in self.slices] != edges[:-1] or edges != sorted(edges) or edges[-1] != stop:
            raise ValueError(f"the slices do not cover layers {start}:{stop} in order")
        if [part.head for part in self.slices] != [False] * (len(self.slices) - 1) + [self.settings.head]:
            raise ValueError("the head is not where the settings put it")
        if list(contexts := (*self.settings.shorter_contexts, self.settings.context)) != sorted(set(contexts)):
            raise ValueError("the shorter contexts are not in order below the context")
        if self.whole and self.embedding is None:
            raise ValueError("a whole model has no embedding table")
        if self.first_token is not None and not 0 <= self.first_token < self.spec.vocab:
            raise ValueError("the first token is outside the vocabulary")
        for part in self.slices:
            self._check_graphs(part)
        compiled = {file for binary in self.binaries for file in binary.graphs}
        if self.left_out and (bare := {g.file for part in self.slices for g in part.graphs.values()} - compiled):
            raise ValueError(f"{min(bare)} is left out, and is in no binary")
        if unlisted := self._used_files() - self.files.keys() - self.left_out.keys():
            raise ValueError(f"{min(unlisted)} is not in the list of files")
        return self

    def _check_graphs(self, part: Slice) -> None:
        if part.graphs.keys() != self.settings.graphs.keys():
            raise ValueError(f"slice {part.name} does not have the graphs that the settings call for")
        for name, graph in part.graphs.items():
            signature = self.settings.signature(self.spec, part.layer_range, part.head, self.settings.graphs[name])
            if graph != GraphEntry.of(graph.file, signature):
                raise ValueError(f"the inputs and outputs of {graph.file} do not fit the settings")
            stages = {port.stage for port in (graph.inputs | graph.outputs).values()}
            if self.settings.kv_bits and (missing := stages - part.encodings.keys()):
                raise ValueError(f"{min(missing)} has no encoding")

    def _used_files(self) -> set[str]:
        used = {name for part in self.slices for name in part.files} | set(self.decode_graphs)
        used |= {name for binary in self.binaries for name in (binary.file, *binary.graphs.values())}
        return (
            used
            | {name for table in (self.embedding, self.head_table, self.side_table) if table for name in table.files}
            | {name for name in (self.tokenizer, self.side_weights) if name}
        )
