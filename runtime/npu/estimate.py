"""What a bundle costs on the NPU, by the performance model in Qualcomm's compiler. No device is involved."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from sparkport.runtime.backends.common.logs import profile_events
from sparkport.runtime.backends.qnn import QnnBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import GraphKey, Role, Settings, Slice
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.errors import BackendError
from sparkport.runtime.files import write_text
from sparkport.runtime.npu.chips import Chip
from sparkport.runtime.npu.memory import port_bytes
from sparkport.runtime.progress import track
from sparkport.runtime.schema import Record

ESTIMATE_FILE = "estimate.json"

# The compiler gives cycles for a few automotive and industrial chips only; this one has a phone's HTP 73.
_MODELLED = Chip("SA8775P", ("SA8775",), 52, 73, 8)
_ROWS = {
    "cycles": ("Simulated (Accelerator exec cycles)",),
    "read_bytes": ("Input Fill", "Intermediate Fill"),
    "spill_bytes": ("Intermediate Spill",),
}


class Cost(Record):
    """The cost of one pass. `floor_bytes` are the weights and the cache, which no graph can avoid reading."""

    cycles: int
    read_bytes: int
    spill_bytes: int
    floor_bytes: int
    host_bytes: int = 0
    """The bytes that cross between the host and the NPU in a pass. The cache stays in place."""


class GraphCost(Cost):
    graph: str
    role: Role
    tokens: int


class ContextCost(Record):
    """The cost of a token while the sequence is no longer than `context`."""

    context: int
    decode_cycles_per_token: int
    draft_cycles: int | None
    prefill_cycles_per_token: int | None


class Estimate(Record):
    """A bundle's estimated cost.

    `decode` is one token, `draft` one speculative pass, and `prefill` one chunk with the head on its last token. The
    head runs once a prompt, so `prefill_cycles_per_token` leaves it out. All are at the bundle's own context.
    """

    format_version: int = 1
    where: Literal["estimated"] = "estimated"
    model: str
    random_weights: bool
    bundle_sha256: str | None = None
    soc_model: int = _MODELLED.soc_model
    qnn_version: str | None
    settings: Settings
    graphs: tuple[GraphCost, ...]
    decode: Cost
    draft: Cost | None
    prefill: Cost | None
    decode_cycles_per_token: int
    decode_read_over_floor: float
    prefill_cycles_per_token: int | None
    head_cycles: int = 0
    contexts: tuple[ContextCost, ...] = ()
    experts_read: int | None = None
    """The number of a layer's experts, all of which are read for every token."""


def read_estimate(bundle: Bundle) -> Estimate | None:
    """Return the estimate kept in the bundle's folder, if it is of the bundle as it is now."""
    try:
        estimate = Estimate.model_validate_json((bundle.folder / ESTIMATE_FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return estimate if estimate.bundle_sha256 == bundle.sha256 else None


def estimate_bundle(bundle: Bundle) -> Estimate:
    """Estimate a bundle's cost, and keep the result in its folder if that can be written."""
    bundle.require_weights()
    source = bundle.manifest.source
    estimate = estimate_slices(
        bundle.spec,
        bundle.settings,
        bundle.manifest.slices,
        lambda part, key: bundle.graph(part, key).path,
        model=source.name,
        random_weights=source.random,
        bundle_sha256=bundle.sha256,
    )
    with suppress(OSError):
        write_text(bundle.folder / ESTIMATE_FILE, estimate.model_dump_json(indent=1) + "\n")
    return estimate


def estimate_slices(
    spec: Spec, settings: Settings, slices: Sequence[Slice], path: Callable[[Slice, GraphKey], Path], **fields: object
) -> Estimate:
    """Estimate the cost of these slices. Those that differ only in their weights' values are compiled once."""
    known: dict[object, dict[str, int]] = {}
    graphs: dict[tuple[str, str], GraphCost] = {}
    qnn_version = None
    wanted = [(part, settings.graphs[name]) for part in slices for name in part.graphs]
    for part, key in track(wanted, "Compiling graphs"):
        bits = tuple(weight.bits for weight in part.quantised_weights.values())
        shape = (
            key if part.layer_range else key.tokens,
            part.head,
            tuple((spec.kinds[layer], spec.sizes(layer)) for layer in part.layer_range),
            bits,
        )
        if shape not in known:
            with QnnBackend(compile_only=True) as backend:
                known[shape], qnn_version = _simulate(backend, path(part, key)), backend.device.qnn_version
        signature = settings.signature(spec, part.layer_range, part.head, key)
        graphs[part.name, key.name] = GraphCost(
            graph=part.graphs[key.name].file,
            role=key.role,
            tokens=key.tokens,
            floor_bytes=_floor(spec, settings, part, key),
            host_bytes=port_bytes(settings, signature.inputs | signature.outputs)[1],
            **known[shape],
        )

    def total(name: str) -> Cost:
        head = "decode" if settings.graphs[name].role == "prefill" else name
        costs = [graphs[part.name, name if part.layer_range else head] for part in slices]
        return Cost(**{field: sum(getattr(cost, field) for cost in costs) for field in Cost.model_fields})

    def at(context: int) -> ContextCost:
        cycles = {key.role: total(name).cycles for name, key in settings.graphs.items() if key.context == context}
        return ContextCost(
            context=context,
            decode_cycles_per_token=cycles["decode"],
            draft_cycles=cycles.get("draft"),
            prefill_cycles_per_token=settings.chunk and (cycles["prefill"] - head_cycles) // settings.chunk,
        )

    head_cycles = sum(graphs[part.name, "decode"].cycles for part in slices if not part.layer_range)
    totals = {role: total(role) if role in settings.graphs else None for role in ("draft", "prefill")}
    decode, contexts = total("decode"), [at(context) for context in (*settings.shorter_contexts, settings.context)]
    experts = [sizes.experts.count for sizes in map(spec.sizes, settings.layer_range) if sizes.experts]
    return Estimate.model_validate(
        {
            "qnn_version": qnn_version,
            "settings": settings,
            "graphs": tuple({cost.graph: cost for cost in graphs.values()}.values()),
            "decode": decode,
            **totals,
            "decode_cycles_per_token": decode.cycles,
            "decode_read_over_floor": round(decode.read_bytes / decode.floor_bytes, 4),
            "prefill_cycles_per_token": contexts[-1].prefill_cycles_per_token,
            "head_cycles": head_cycles,
            "contexts": contexts,
            "experts_read": max(experts, default=None),
            **fields,
        }
    )


def _simulate(backend: QnnBackend, model: Path) -> dict[str, int]:
    with tempfile.TemporaryDirectory(prefix="sparkport-") as scratch:
        profile = Path(scratch, "profile.csv")
        options = {"profiling_level": "detailed", "profiling_file_path": str(profile)}
        backend.compile([model], [Path(scratch, "graph.onnx")], _MODELLED, options)
        values = {event.name: event.value for event in profile_events(profile.read_text("utf-8"))}
    try:
        return {name: sum(int(values[row]) for row in rows) for name, rows in _ROWS.items()}
    except KeyError as missing:
        raise BackendError(f"QNN's profile has no {missing}. Estimates need onnxruntime-qnn 2.7 on x86-64.") from None


def _floor(spec: Spec, settings: Settings, part: Slice, key: GraphKey) -> int:
    caches = settings.signature(spec, part.layer_range, part.head, key).ports("cache")
    cache = sum(prod(port.shape) for port in caches) * (1 if settings.kv_bits == 8 else 2)
    if part.quantised_weights:
        return cache + sum(weight.bytes for weight in part.quantised_weights.values())
    shapes = [spec.layer_shapes(layer) for layer in part.layer_range] + [spec.head_shapes()] * part.head
    return cache + 2 * sum(prod(shape) for tensors in shapes for shape in tensors.values())  # floats run as fp16
