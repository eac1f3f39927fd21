"""Changes of basis. Each leaves the float model's output as it was, and makes its tensors easier to round."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calibration.rotation import dense, read_through, rotation, signs
from calibration.statistics import Statistics
from export.layer import product_block
from export.weights import query_bases
from runtime.basis import Basis
from runtime.encoding import Array, Tensors
from runtime.signature import input_stage
from runtime.spec import Spec

_QUIET_CHANNEL = 0.1
_ZERO_GAIN = 1e-12


def residual_basis(spec: Spec, methods: Collection[str]) -> Basis:
    return replace(rotation(spec.hidden), scale=signs(spec.hidden)) if "rotate" in methods else Basis()


def fold_norm(gain: Array, residual: Basis) -> tuple[Array, Basis]:
    """The norm's new weight and its output's basis. Only a norm without a gain commutes with a rotation."""
    if residual.scale is None:
        return gain, Basis()
    return np.ones_like(gain), replace(
        residual, scale=residual.scale / np.where(gain == 0, np.float32(_ZERO_GAIN), gain)
    )


class Rebased:
    """A layer's `weights`, changed in place, and the `bases` of its stages."""

    def __init__(
        self, spec: Spec, layer: int, weights: Tensors, methods: Collection[str], statistics: Statistics
    ) -> None:
        self._spec, self._prefix, self._methods = spec, f"layer{layer}.", methods
        self.weights, self.bases = weights, query_bases(spec, layer)
        self.bases[input_stage(layer)] = residual = residual_basis(spec, methods)
        smoothing = statistics if "smooth" in methods else None
        self._values(smoothing)
        self._product(smoothing)
        self._residual(residual)
        if "balance_keys" in methods:
            self._keys(statistics)

    def _residual(self, basis: Basis) -> None:
        for norm, readers in (("attn_norm", "qkvg"), ("mlp_norm", ("gate", "up"))):
            gain = f"{self._prefix}{norm}.weight"
            self.weights[gain], normed = fold_norm(self.weights[gain], basis)
            self._name(normed, norm)
            self._read(normed, *(f"{reader}_proj" for reader in readers))
        self._write(basis, "o_proj", "down_proj")
        self._name(basis, "attn_residual", "hidden")

    def _values(self, statistics: Statistics | None) -> None:
        """Attention mixes tokens and the gate scales whole heads, so both let a map within each head through."""
        spec = self._spec
        turn = rotation(spec.head_dim) if "rotate" in self._methods else Basis()
        scale = np.tile(signs(spec.head_dim), (spec.kv_heads, 1, 1))
        if statistics:
            rms = _floored(statistics.value_rms.reshape(scale.shape))
            use = _row_norms(self.weights[f"{self._prefix}o_proj.weight"]).reshape(spec.kv_heads, -1, spec.head_dim)
            scale *= np.sqrt(_floored(_rms(use, 1)) / rms)
            if "balance_keys" in self._methods:
                scale /= _rms(rms * scale, 2)  # a scale for each head, though the cache has one encoding
        elif "rotate" not in self._methods:
            return
        by_query_head = np.repeat(scale, spec.group, axis=0)
        self._write(replace(turn, scale=scale.ravel()), "v_proj")
        self._name(replace(turn, scale=scale), "v_cache")
        self._name(replace(turn, scale=by_query_head), "attn_out", *["attn_gated"] * bool(spec.attn_gate))
        self._read(replace(turn, scale=by_query_head.ravel()), "o_proj")

    def _product(self, statistics: Statistics | None) -> None:
        """A scale passes through the product by way of `up_proj`. A rotation cannot, and is an op of its own."""
        mixing = "mix_product" in self._methods
        if not (statistics or mixing):
            return
        scale = signs(self._spec.mlp)
        if statistics:
            use, rms = _row_norms(self.weights[f"{self._prefix}down_proj.weight"]), statistics.product_rms
            even = _floored(use) ** 0.75 / _floored(rms) ** 0.25
            scale *= even / even.mean()
        basis = Basis(scale=scale)
        self._write(basis, "up_proj")
        self._name(basis, "mlp_product")
        if mixing:
            basis = replace(rotation(product_block(self._spec)), scale=scale)
            self.weights[f"{self._prefix}mlp_mix.matrix"] = dense(basis, product_block(self._spec))
            self._name(basis, "mlp_mixed")
        self._read(basis, "down_proj")

    def _keys(self, statistics: Statistics) -> None:
        """A key channel's rounding error counts as much as the queries use that channel."""
        spec, mean = self._spec, statistics.key_mean
        spread = _floored(np.sqrt(np.maximum(statistics.key_rms**2 - mean**2, 0)))
        use = _floored(_rms(statistics.query_rms.reshape(spec.kv_heads, -1, spec.head_dim), 1))
        scale = np.sqrt(use / spread) * signs(spec.head_dim)
        scale /= _rms(spread * scale, 2)
        inverse, turn = 1 / np.repeat(scale, spec.group, axis=0), rotation(spec.head_dim & -spec.head_dim)
        added = {
            "q_scaled.factor": inverse,
            "k_centred.mean": mean,
            "k_scaled.factor": scale,
            "qk_mix.matrix": dense(turn, spec.head_dim),
        }
        self.weights |= {self._prefix + name: value for name, value in added.items()}
        query_scale = inverse * np.float32(spec.head_dim**-0.5)
        self._name(Basis(scale=query_scale), "q_scaled")
        self._name(replace(turn, scale=query_scale), "q_mixed")
        self._name(Basis(offset=mean), "k_centred")
        self._name(Basis(offset=mean, scale=scale), "k_scaled")
        self._name(replace(turn, offset=mean, scale=scale), "k_mixed", "k_cache")

    def _name(self, basis: Basis, *stages: str) -> None:
        self.bases |= {self._prefix + stage: basis for stage in stages}

    def _read(self, basis: Basis, *stages: str) -> None:
        for name in self.weights.keys() & {f"{self._prefix}{stage}.weight" for stage in stages}:
            self.weights[name] = read_through(basis, self.weights[name])

    def _write(self, basis: Basis, *stages: str) -> None:
        self._name(basis, *stages)
        names = {f"{self._prefix}{stage}.{part}" for stage in stages for part in ("weight", "bias")}
        for name in self.weights.keys() & names:
            self.weights[name] = basis.to_graph(self.weights[name])


def _rms(values: Array, axis: int) -> Array:
    return np.sqrt(np.mean(values**2, axis=axis, keepdims=True))


def _row_norms(matrix: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


def _floored(magnitudes: Array) -> Array:
    """A channel that was quiet in calibration may not stay so, and must not be scaled up without bound."""
    return np.maximum(magnitudes, _QUIET_CHANNEL * magnitudes.mean(axis=-1, keepdims=True) + np.float32(_ZERO_GAIN))
