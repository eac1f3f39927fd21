"""The recurrent states of a hybrid, kept as `runtime/state/recurrent.py` keeps them, and one snapshot to go back to.

The small parts go from step to step as forwarded outputs. A delta layer's matrix is too large to copy for each token,
so it lies in two of genai's buffers, which are written in place: as the graphs read it, and in float32. Every part has
a first axis of 1. Cutting that axis to 0 makes the work on it cost nothing, which takes the place of a branch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sparkport.export.genai.layout import PackageLayout, of_sequence, of_step
from sparkport.export.genai.speculative.protocol import Fields
from sparkport.export.genai.stage import HostGraph, Operand, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import GraphKey
from sparkport.runtime.bundle.signature import DECAY_SCALE, PENDING_ROWS, Port, PortRole

# A template may write the last few tokens of a prompt otherwise in the next one, so the snapshot is taken before them.
_UNSETTLED = 16


class _Part(NamedTuple):
    """A forwarded part of the state. At the start of a sequence it is `first`, broadcast to its shape."""

    name: str
    shape: tuple[int, ...]
    first: Array

    def read(self, g: HostGraph) -> ir.Value:
        return g.input(self.name, self.first.dtype.name, self.shape)

    def read_if_any(self, g: HostGraph) -> ir.Value:
        return g.state(self.name, np.zeros((0, *self.shape[1:]), self.first.dtype))

    def write(self, g: HostGraph, value: ir.Value) -> None:
        g.output(f"next_{self.name}", value, self.first.dtype.name, self.shape)

    def named(self, prefix: str) -> "_Part":
        return self._replace(name=f"{prefix}.{self.name}")


_PENDING = _Part("pending_rows", (1,), np.zeros(1, np.int64))
_MARK = _Part("snapshot_length", (1,), np.zeros(1, np.int64))


def resume(layout: PackageLayout, data: DataFile) -> PipelineStage:
    """Build the stage that picks the state before a prompt's chunk: empty at position 0, or a client's snapshot."""
    g, client = HostGraph("resume" if layout.plain is layout else "resume_turn", data), layout.plain is not layout
    start = g.input("start", "int64", ())
    fresh = g.Equal(start, 0)
    goes_on = g.And(g.Not(fresh), g.Equal(start, g.input("previous_length", "int64", ()) if client else start))
    goes_back = g.Not(g.Or(fresh, goes_on))
    saves = g.Or(fresh, g.LessOrEqual(g.Add(start, _UNSETTLED), Fields(g).whole("answer"))) if client else None

    def either(*choices: tuple[ir.Value, ir.Value]) -> ir.Value:
        return g.Concat(*(_only_if(g, wanted, value) for wanted, value in choices), axis=0)

    def restored(part: _Part, saved: ir.Value | None) -> ir.Value:
        first = g.cast(g.Expand(part.first.astype(np.float32), part.shape), part.first.dtype.name)
        return either((fresh, first), *([(goes_back, saved)] if saved else []))

    def save(part: _Part, saved: ir.Value | None, value: ir.Value) -> None:
        if saves and saved:
            part.write(g, either((saves, value), (g.Not(saves), saved)))

    for part in (_PENDING, *_parts(layout)):
        saved = part.named("saved").read_if_any(g) if client else None
        now = g.Concat(restored(part, saved), _only_if(g, goes_on, part.read_if_any(g)), axis=0)
        part.write(g, now)
        save(part.named("saved"), saved, now)
    for port in _ports(layout, layout.prompt, "state", tensor="state"):
        matrix = _Matrix(g, layout, port)
        part = _Part(f"saved.{port.stage}", matrix.flat, np.zeros(1, np.float32))
        saved = part.read_if_any(g) if client else None
        save(part, saved, matrix.write(restored(part, saved)))
    if client:
        save(_MARK, _MARK.read_if_any(g), g.Reshape(start, [1]))
    return g.save([layout.prompt])


def snapshot_length(g: HostGraph) -> ir.Value:
    return _MARK.read(g)


def advance_states(g: HostGraph, layout: PackageLayout, key: GraphKey, count: ir.Value) -> None:
    """Take the step's first `count` rows into every state."""
    parts, count, pending = {part.name: part for part in _parts(layout)}, g.Reshape(count, [1]), _PENDING.read(g)
    folds = g.Greater(total := g.Add(pending, count), PENDING_ROWS)
    _PENDING.write(g, kept := g.Where(folds, 0, total))

    def new_rows(port: Port) -> ir.Value:
        return g.Slice(g.input(of_step(port.stage), _dtype(layout, port), port.shape), [0], count, [-2])

    for port in _ports(layout, key, "rows", tensor="conv"):
        history = parts[of_sequence(port.stage)]
        rows = g.Concat(history.read(g), new_rows(port), axis=1)
        history.write(g, g.Slice(rows, count, g.Add(count, history.shape[1]), [1]))
    for port in _ports(layout, key, "state", tensor="state"):
        *held, fed = (parts[of_sequence(each.stage)] for each in _ports(layout, key, "state", layer=port.layer)[2:])
        *new, logs = map(new_rows, _ports(layout, key, "rows", layer=port.layer)[1:])
        k, update = (g.Concat(g.Slice(a.read(g), [0], pending, [2]), b, axis=2) for a, b in zip(held, new, strict=True))
        # The sums from each row to the last: of all the rows, and then of those after each.
        logs = g.Pad(g.Transpose(g.cast(logs, "float64"), perm=[0, 1, 3, 2]), [0] * 7 + [1])
        left = g.cast(g.Exp(g.Div(g.CumSum(logs, 3, reverse=1), np.array(DECAY_SCALE))), "float32")
        decays = g.Mul((exact := parts[f"exact.{fed.name}"]).read(g), g.Slice(left, [0], [1], [3]))
        each = g.Concat(g.Slice(decays, [0], pending, [3]), g.Slice(left, [1], g.Add(count, 1), [3]), axis=3)
        whole, matrix = g.Slice(decays, [PENDING_ROWS], [PENDING_ROWS + 1], [3]), _Matrix(g, layout, port)
        s, share, keys, shares, updates = (
            g.cast(_only_if(g, folds, x), "float32") for x in (matrix.exact, whole, k, each, update)
        )
        keys = g.Mul(g.Transpose(keys, perm=[0, 1, 3, 2]), shares)
        matrix.write(g.Add(g.Mul(g.Reshape(s, [-1, *port.shape[1:]]), share), g.MatMul(keys, updates)))
        for part, rows in zip(held, (k, update), strict=True):
            part.write(g, _filled(g, rows, kept, 2))
        decays = g.Concat(_filled(g, each, kept, 3), g.Where(folds, 1.0, whole), axis=3)
        exact.write(g, decays)
        fed.write(g, g.cast(decays, fed.first.dtype.name))


class _Matrix:
    """One layer's two buffers. The float32 copy lies in genai's convolution state, which must have three axes."""

    def __init__(self, g: HostGraph, layout: PackageLayout, port: Port) -> None:
        (_, heads, rows, columns), name = port.shape, layout.matrices[port.stage]
        self._g, self.flat = g, (1, heads * rows, columns)
        self._kinds: dict[str, tuple[str, tuple[int, ...]]] = {
            name.replace("recurrent", "conv"): ("float32", self.flat),
            name: (_dtype(layout, port), port.shape),
        }
        self._buffers = [g.input(f"past.{name}", *kind) for name, kind in self._kinds.items()]
        self.exact = self._buffers[0]

    def write(self, matrix: ir.Value) -> ir.Value:
        """Write `matrix` unless its first axis is empty, and return the float32 buffer as it then is."""
        g, written = self._g, []
        indices = g.Unsqueeze(g.Range(0, g.Gather(g.Shape(matrix), 0), 1), [1])
        for buffer, (name, (dtype, shape)) in zip(self._buffers, self._kinds.items(), strict=True):
            written.append(g.ScatterND(buffer, indices, g.Reshape(g.cast(matrix, dtype), [-1, *shape[1:]])))
            g.output(f"present.{name}", written[-1], dtype, shape)
        return written[0]


def _parts(layout: PackageLayout) -> Iterator[_Part]:
    for port in _ports(layout, layout.prompt, "state"):
        encoding = layout.bundle.encoding(layout.slice_of(port), port.stage)
        part = _Part(of_sequence(port.stage), port.shape, np.full(1, encoding.zero_point, encoding.dtype))
        if port.tensor == "decay":  # no row is pending, and the whole of the matrix is left
            shares = np.eye(PENDING_ROWS + 1, dtype=np.float32)[-1]
            yield part._replace(first=shares).named("exact")
            yield part._replace(first=shares.astype(encoding.dtype))
        elif port.tensor != "state":
            yield part


def _ports(layout: PackageLayout, key: GraphKey, role: PortRole, **facts: object) -> list[Port]:
    signatures = (layout.bundle.signature(part, key) for part in layout.slices[:-1])
    return [port for signature in signatures for port in signature.ports(role, **facts)]


def _dtype(layout: PackageLayout, port: Port) -> str:
    return layout.bundle.encoding(layout.slice_of(port), port.stage).dtype


def _only_if(g: HostGraph, wanted: ir.Value, x: Operand) -> ir.Value:
    return g.Slice(x, [0], g.Reshape(g.cast(wanted, "int64"), [1]))


def _filled(g: HostGraph, x: ir.Value, count: ir.Value, axis: int) -> ir.Value:
    """Return the first `count` along an axis, and then zeros for the other pending rows."""
    pads = g.Mul(g.Sub(PENDING_ROWS, count), np.eye(8, dtype=np.int64)[4 + axis])
    return g.Pad(g.Slice(x, [0], count, [axis]), pads)
