"""Large biases on Q and K, as Qwen2 has, add a huge constant to every score. Softmax ignores it; 16 bits cannot."""

import numpy as np

from sparkport.export.weights import Weights
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.engine.rotary import rotary_tables, turned

_LARGE_OFFSET, _LARGE_KEY = 32.0, 64.0
_POSITIONS = 256


def score_offset(weights: Weights, layers: range) -> float:
    """Return the most that the biases alone can add to a score."""
    return max((float(np.abs(q * k).sum(-1).max()) for q, k in _biases(weights, layers)), default=0.0)


def large_biases(weights: Weights, layers: range) -> bool:
    large_key = any(np.abs(k).max() > _LARGE_KEY for _, k in _biases(weights, layers))
    return large_key or score_offset(weights, layers) > _LARGE_OFFSET


def key_mean(weights: Weights, layer: int, settings: Settings) -> Array:
    """Return K's bias [kv_heads, 1, size], rotated and averaged over the context, in values that float16 holds
    exactly.
    """
    [(_, k)] = _biases(weights, range(layer, layer + 1))
    positions = np.linspace(0, settings.context, _POSITIONS).round()
    keys = turned(k[None], *rotary_tables(weights.spec.rope[weights.spec.kinds[layer]], positions))[0]
    return np.asarray(keys.mean(1, keepdims=True).astype(np.float16), np.float32)


def _biases(weights: Weights, layers: range) -> list[tuple[Array, Array]]:
    """Return each layer's scaled Q bias as [kv_heads, group, size], and its K bias as [kv_heads, 1, size]."""
    found = []
    for layer in layers if weights.spec.qkv_bias else ():
        sizes = weights.spec.sizes(layer)
        q, k = (weights.tensor(f"layer{layer}.{side}_proj.bias") for side in "qk")
        found.append((q.reshape(sizes.kv_heads, -1, sizes.head_dim), k.reshape(sizes.kv_heads, 1, sizes.head_dim)))
    return found
