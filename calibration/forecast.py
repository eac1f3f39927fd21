"""Say how long a build will take and how much disk it needs, before it starts.

The work is counted from the model's shapes, in three kinds, and a little of each kind is timed on this machine.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from sparkport.calibration.data.samples import Samples
from sparkport.calibration.draft_table import affordable_tokens
from sparkport.calibration.methods.statistics import plain_stream
from sparkport.calibration.methods.weigh_outputs import has_hessian, weighed_samples
from sparkport.calibration.products import multiplier
from sparkport.calibration.qdq.rounding import weight_format
from sparkport.calibration.qdq.weights import matrix_stage
from sparkport.calibration.recipe import Recipe
from sparkport.export.plan import plan_slices
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.progress import note

_LONG = 2e12
"""So many multiply-adds take about a minute on one core."""
# Fitted to timed builds: how often numpy passes over each weight of 4 or 8 bits, and over each activation.
_WEIGHT_PASSES = {4: 500, 8: 200}
_ACTIVATION_PASSES = 90
_TIMED_SIZE, _TIMED_SECONDS = 1024, 0.2


@dataclass
class Forecast:
    fast_products: float = 0
    """The multiply-adds that run in a faster type than float32, on a CPU that has one."""
    float_products: float = 0
    elementwise: float = 0
    bundle_bytes: int = 0
    scratch_bytes: int = 0

    def seconds(self) -> float:
        square = np.ones((_TIMED_SIZE, _TIMED_SIZE), np.float32)
        multiply = multiplier(square)
        return (
            self.fast_products / square.size / _TIMED_SIZE * _timed(lambda: multiply(square))
            + self.float_products / square.size / _TIMED_SIZE * _timed(lambda: square @ square)
            + self.elementwise / square.size * _timed(lambda: square * square)
        )


def forecast(weights: Weights, settings: Settings, recipe: Recipe, samples: Samples, *, weighing: bool) -> Forecast:
    """Count a build's work and disk. `weighing` says whether the passes of `weigh_outputs` run."""
    spec, fitting, total = weights.spec, "fit_outputs" in settings.methods, Forecast()
    hidden, side = spec.hidden, spec.layers * (spec.side or 0)
    streams, fitted = 1 + fitting, len(samples.fitted) * samples.tokens
    plain = (len(plain_stream(samples)) + len(samples.held_out)) * samples.tokens
    weighed = len(weighed_samples(samples)) * samples.tokens if weighing else 0
    formats, hessians, widest = [], 0, 0
    for layer in range(settings.layers[1]):
        shapes = {name: shape for name, shape in spec.layer_shapes(layer).items() if len(shape) == 2}
        size, inside = sum(map(prod, shapes.values())), layer in settings.layer_range
        tokens = streams * fitted + 3 * weighed if inside else fitted
        total.fast_products += size * tokens
        total.elementwise += _ACTIVATION_PASSES * tokens * sum(map(max, shapes.values()))
        if not inside:
            continue
        inputs = [hidden, hidden, *{columns for _, columns in shapes.values()}]
        grams = sum(width**2 for width in inputs) / 2
        outputs = sum(rows**2 for rows, _ in shapes.values() if has_hessian(rows, weighed))
        total.fast_products += (grams + outputs / 2) * weighed / 2
        total.float_products += size * plain
        if fitting or "gptq" in settings.methods:
            total.fast_products += (grams + fitting * hidden * sum(inputs)) * fitted / 2
            total.float_products += sum(rows * columns**2 for rows, columns in shapes.values()) * (1 + fitting)
        formats += [weight_format(s[::-1], recipe.bits(matrix_stage(name)), recipe.block) for name, s in shapes.items()]
        hessians, widest = hessians + outputs, max(widest, sum(inputs))
    if settings.head:
        formats.append(weight_format((hidden, spec.vocab), recipe.bits("head"), recipe.block))
        total.fast_products += hidden * spec.vocab * (3 * weighed + hidden * fitting)
        total.float_products += hidden * spec.vocab * (hidden / 2 + 1024)
    total.elementwise += sum(_WEIGHT_PASSES[form.bits] * form.elements for form in formats)
    total.bundle_bytes = sum(form.bytes for form in formats)
    if settings.whole(spec):
        total.bundle_bytes += 2 * spec.vocab * (hidden + side)
        if settings.draft and not (samples.record.quick or weights.source.random):
            size = sum(form.elements for form in formats)
            total.float_products += 2 * size * affordable_tokens(size, spec.vocab)
    # The passes of `weigh_outputs` free their activations before the slices need room for theirs.
    sweeping = streams * fitted * (widest + hidden * (2 + len(plan_slices(spec, settings))))
    total.scratch_bytes = 4 * (fitted * (hidden + side) + max(weighed * hidden * spec.layers, sweeping + hessians))
    return total


def announce(expected: Forecast, folder: Path) -> None:
    """Print the forecast of a long build in `folder`, and warn if its disk looks too small."""
    needed, free = expected.bundle_bytes + expected.scratch_bytes, shutil.disk_usage(folder).free
    if expected.fast_products + expected.float_products >= _LONG:
        minutes = max(1, round(expected.seconds() / 60))
        duration = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
        note(
            f"This build will take about {duration} and {needed / 2**30:.1f} GiB of disk, "
            f"of which the bundle keeps {expected.bundle_bytes / 2**30:.1f} GiB."
        )
    if needed > free:
        note(
            f"Warning: this build needs about {needed / 2**30:.1f} GiB of disk, and {free / 2**30:.1f} GiB are free. "
            "Make room, put --out on another disk, or lower --calibration-tokens."
        )


def _timed(work: Callable[[], object]) -> float:
    """Return the seconds that one call of `work` takes, once it is warm."""
    work()
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < _TIMED_SECONDS or not count:
        work()
        count += 1
    return elapsed / count
