"""Captured activations as calibration samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sparkport.calibration.data.capture import VERSION, VERSION_KEY, capture_key, result_port
from sparkport.calibration.data.npz import Npz
from sparkport.calibration.data.samples import Samples
from sparkport.calibration.data.spool import Spool
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Calibration, Settings
from sparkport.runtime.bundle.signature import Geometry, Port, Signature
from sparkport.runtime.engine.masks import MASKED
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import file_sha256
from sparkport.runtime.schema import check_version

_HELD_OUT_SHARE = 8
_MASKING = -50.0
# A capture from a bf16 run replays to about 1%; the neighbouring layer is off by far more.
_REPLAY_ERROR = 0.1


class CapturedSamples(Samples):
    """Samples of one token each, from npz captures. A rolled window is read as a ring, less its first slot."""

    def __init__(self, paths: Sequence[Path], weights: Weights, settings: Settings) -> None:
        self._weights, self._layers = weights, settings.layer_range
        self.geometry, self.tokens = Geometry(weights.spec, settings.context, "ring"), 1
        self._signature = Signature(self.geometry, self._layers)
        self._ports = [*self._signature.inputs.values(), result_port(self._signature)]
        self._files = [Npz(path.expanduser()) for path in paths]
        self._counts = [self._count(file) for file in self._files]
        total = sum(self._counts)
        spare = total // _HELD_OUT_SHARE
        self.fitted, self.held_out = range(total - spare), range(total - spare, total)
        self._order = np.argsort(np.arange(total) % _HELD_OUT_SHARE == _HELD_OUT_SHARE - 1, kind="stable").argsort()
        self.record = Calibration(source=", ".join(path.name for path in paths), tokens=len(self.fitted))
        self.key = [file_sha256(file.path) for file in self._files]

    def start(self, spool: Spool, layer: int) -> None:
        self._spool, first = spool, 0
        for file, count in zip(self._files, self._counts, strict=True):
            numbers = self._order[first : first + count].tolist()
            for port in self._ports:
                key = self._key(file, port)
                place = ("start",) if port is self._ports[0] else (port.role, port.stage)
                for sample, values in zip(numbers, file.samples(key, file.shape(key)[-len(port.shape) :]), strict=True):
                    spool[*place, sample] = self._checked(file, port, values)
            self._replay(file, numbers[0])
            first += count

    def feed(self, sample: int, port: Port) -> Array:
        values = self._spool[port.role, port.stage, sample]
        return values * self.cached(sample, port)[:, None] if port.role == "cache" else values

    def _key(self, file: Npz, port: Port) -> str:
        key = port.name if port.name in file.keys else capture_key(port, self._signature)
        if key not in file.keys:
            raise self._foreign(file, f"it has no array {key}")
        return key

    def _count(self, file: Npz) -> int:
        if VERSION_KEY in file.keys:
            check_version(file.path, int(next(file.samples(VERSION_KEY, ()))), VERSION)
        longer = range(self._layers.start, min(self._layers.stop + 1, self.geometry.spec.layers))
        more = Signature(self.geometry, longer).ports("cache", "state", layer=self._layers.stop)
        if any(port.name in file.keys for port in more):
            raise self._foreign(file, "it holds more layers")
        counts = set()
        for port in self._ports:
            key, shape = self._key(file, port), port.shape
            found = file.shape(key)
            rolled = (*shape[:2], shape[2] + 1, *shape[3:]) if _is_window(port) else shape
            if found[-len(shape) :] not in (shape, rolled) or len(found) > len(shape) + 1:
                raise self._foreign(file, f"{key} has shape {list(found)}, and one sample should be {list(shape)}")
            counts.add(found[0] if len(found) > len(shape) else 1)
        if len(counts) > 1 or 0 in counts:
            raise self._foreign(file, f"its arrays have {' or '.join(map(str, sorted(counts)))} samples")
        return counts.pop()

    def _checked(self, file: Npz, port: Port, values: Array) -> Array:
        if port.role == "mask":
            values = np.where(values < _MASKING, MASKED, values)
        if not np.isfinite(values).all():
            raise SparkportError(f"{self._key(file, port)} in {file.path} holds NaN or infinity. Capture it again.")
        return values[:, :, -port.shape[2] :] if _is_window(port) else values

    def _replay(self, file: Npz, sample: int) -> None:
        x = hidden = self._spool["start", sample]
        for layer in self._layers:
            [(_, outputs)] = self.forward(layer, self._weights.layer(layer), Form(), [(sample, hidden)])
            hidden = outputs["hidden"]
        expected = self.feed(sample, self._ports[-1])
        # Against what the layers add: the residual stream alone would pass for any of them.
        if not np.linalg.norm(hidden - expected) <= _REPLAY_ERROR * np.linalg.norm(expected - x):
            raise self._foreign(file, "running its inputs through them does not give its hidden_out")

    def _foreign(self, file: Npz, reason: str) -> SparkportError:
        layers, context = f"{self._layers.start}:{self._layers.stop}", self.geometry.context
        return SparkportError(
            f"{file.path} is not a capture of this bundle's layers {layers} at context {context}: {reason}. "
            f"Export the layers and context that it was made for, or run "
            f"`sparkport capture --layers {layers} --context {context}` on the same model."
        )


def _is_window(port: Port) -> bool:
    return port.role == "cache" and port.kind == "sw"
