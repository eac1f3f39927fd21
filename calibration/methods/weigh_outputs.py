"""`weigh_outputs` (YAQA): how errors in each matrix's outputs reach the final KL, from one pass forwards and one back.

The gradient of a random probe of the logits has the KL's Hessian, the Fisher information, as its covariance.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sparkport.calibration.data.samples import SampleHost, Samples
from sparkport.calibration.data.spool import Spool
from sparkport.calibration.methods.hessian import Hessian
from sparkport.calibration.products import multiplier
from sparkport.calibration.segments import matrix_groups
from sparkport.export.graph import head_pieces
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.engine.driver import feeds
from sparkport.runtime.progress import track

_FEWEST_TOKENS, _SHARE = 4096, 1 / 3
# With fewer, the correlations of a matrix's outputs are mostly noise.
_TOKENS_AN_OUTPUT = 2


def weigh_outputs(weights: Weights, samples: Samples, spool: Spool, form: Form) -> dict[str, float]:
    """Spool the outputs' Hessians, and return the harm to be expected from rounding a weight of each matrix."""
    if ("harm",) not in spool:  # else an interrupted run has done it
        spool["harm",] = np.array([*_measure(weights, samples, spool, form).items()], "U80, float64")
    return dict(spool["harm",].tolist())


def weighed_samples(samples: Samples) -> list[int]:
    """Return the samples that go forwards and back. That costs three passes, so only a share of them do."""
    available = len(samples.ordinary)
    count = min(available, max(round(available * _SHARE), -(-_FEWEST_TOKENS // samples.tokens)))
    return list(np.linspace(0, available - 1, count).astype(int).tolist())


def has_hessian(channels: int, tokens: int) -> bool:
    """Return whether so many tokens can show how one side of a matrix is correlated."""
    return _TOKENS_AN_OUTPUT * channels <= tokens


def _measure(weights: Weights, samples: Samples, spool: Spool, form: Form) -> dict[str, float]:
    chosen = weighed_samples(samples)
    layers, harm = range(weights.spec.layers), dict[str, float]()
    for sample in chosen:
        spool["forward", 0, sample] = spool["start", sample]
    for layer in track(layers, "Measuring each matrix's sensitivity (pass 1 of 2)"):
        inputs = ((sample, spool["forward", layer, sample]) for sample in chosen)
        for sample, outputs in samples.forward(layer, weights.layer(layer), form, inputs):
            spool["forward", layer + 1, sample] = outputs["hidden"]
    last = [spool.pop(("forward", layers.stop, sample)) for sample in chosen]
    for sample, gradient in zip(chosen, _probe_head(weights, last), strict=True):
        spool["gradient", sample] = gradient
    for layer in track(layers[::-1], "Measuring each matrix's sensitivity (pass 2 of 2)"):
        harm |= _back_through(layer, weights.layer(layer), samples, chosen, spool, form)
    return harm


def output_hessians(spool: Spool, weights: Tensors) -> Tensors:
    """Return the outputs' Hessians of those of a layer's `weights` that have one, in the float graph's basis."""
    return {name: spool["outputs", name] for name in weights if ("outputs", name) in spool}


def _probe_head(weights: Weights, streams: Sequence[Array]) -> list[Array]:
    """Return the gradient at the last layer's output. The softmax is a running one, so that the head is read once."""
    spec, random, gain = weights.spec, np.random.default_rng(0), weights.tensor("final_norm.weight")
    x = np.concatenate(streams)
    size = spec.rms(x)
    x /= size
    total, noise = np.full_like(size, -np.inf), np.zeros_like(size)
    probed, expected = np.zeros_like(x), np.zeros_like(x)
    for name in head_pieces(spec):
        piece = gain[:, None] * weights.tensor(name)
        to_logits, to_stream = multiplier(piece), multiplier(piece.T)
        for i in range(len(x)):
            logits = spec.capped(to_logits(x[i]))
            peak = logits.max(-1, keepdims=True)
            roots = np.exp((logits - peak) / 2)
            grown = np.logaddexp(total[i], peak + np.log(np.sum(roots**2, -1, keepdims=True)))
            kept, total[i] = np.exp((total[i] - grown) / 2), grown
            roots *= np.exp((peak - grown) / 2)
            probe = roots * (random.integers(2, size=roots.shape, dtype=np.int8) * 2 - 1)
            noise[i] = noise[i] * kept + probe.sum(-1, keepdims=True)
            probed[i] = probed[i] * kept + to_stream(probe)
            expected[i] = expected[i] * kept**2 + to_stream(roots**2)
    probed -= noise * expected
    return list(((probed - x * np.mean(probed * x, -1, keepdims=True)) / size)[:, None])


def _back_through(
    layer: int, plain: Tensors, samples: Samples, chosen: Sequence[int], spool: Spool, form: Form
) -> dict[str, float]:
    from sparkport.calibration.autograd import Backward  # only this method needs torch

    graph, tokens = samples.layer_graph(layer, form), len(chosen) * samples.tokens
    inputs, outputs = defaultdict[str, Hessian](Hessian), defaultdict[str, Hessian](Hessian)
    energy = defaultdict[str, float](float)
    firsts = {name: group.weights[0] for group in matrix_groups(graph) for name in group.weights}
    backward = Backward(graph, plain)
    for sample in chosen:
        host = SampleHost(samples, sample, graph.signature, spool.pop(("forward", layer, sample)))
        spool["gradient", sample], matrices = backward(feeds(host), spool["gradient", sample])
        for name, (x, gradient) in matrices.items():
            squares = np.mean(gradient**2, 1)
            energy[name] += float(squares @ np.mean(x**2, 1)) / tokens
            if name == firsts[name] and has_hessian(x.shape[1], tokens):
                inputs[name].add(x[samples.opening_rows(sample) :])
            if has_hessian(gradient.shape[1], tokens):
                # A few tokens have huge gradients. Tempered, they leave the others a say.
                outputs[name].add(gradient / (squares[:, None] ** 0.4 + 1e-20))
    for name, hessian in outputs.items():
        spool["outputs", name] = hessian.shrunk
    inputs |= {name: inputs[first] for name, first in firsts.items() if first in inputs}
    left = {name: np.prod([side[name].flatness for side in (inputs, outputs) if name in side]) for name in energy}
    return {name: energy[name] * float(np.mean(plain[name] ** 2) * left[name]) for name in energy}
