"""`rotate` and `mix_product` (QuaRot): orthogonal maps of any size that spread every channel over all the others."""

from collections.abc import Collection
from dataclasses import replace
from math import gcd

import numpy as np
from scipy.linalg import hadamard

from sparkport.calibration.methods.sort_channels import GROUP, channel_order
from sparkport.export.graph import describe
from sparkport.export.ops import Form
from sparkport.export.weights import Weights
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.encoding import Array

_ZERO_GAIN = 1e-12


def residual_basis(weights: Weights, layers: range, methods: Collection[str]) -> Basis:
    """Return the stream's rotation, which is none unless all that is added to the stream comes from a matrix."""
    spec = weights.spec
    if "rotate" not in methods or not all(describe(spec, layer, Form()).stream_folds for layer in range(spec.layers)):
        return Basis()
    order = channel_order(weights, layers) if "sort_channels" in methods else None
    return replace(rotation(spec.hidden if order is None else GROUP), scale=signs(spec.hidden), order=order)


def spread_evenly(basis: Basis, channel: int) -> Basis:
    """Move a channel to the first row of its block of the rotation, whose entries are all equal.

    A huge value there comes out with one sign and the least possible peak, and so needs half a range or less.
    """
    assert basis.scale is not None and basis.outer is not None and basis.inner is not None
    order = np.arange(len(basis.scale), dtype=np.float32) if basis.order is None else basis.order.copy()
    place = int(np.flatnonzero(order == channel)[0])
    places = [place, place - place % (len(basis.outer) * len(basis.inner))]
    order[places] = order[places[::-1]]
    return replace(basis, order=order)


def fold_norm(gain: Array, residual: Basis) -> tuple[Array, Basis]:
    """Return the norm's new weight and its output's basis. Only a norm without a gain commutes with a rotation."""
    if residual.scale is None:
        return gain, Basis()
    divisor = np.where(gain == 0, np.float32(_ZERO_GAIN), gain)
    return np.ones_like(gain), replace(residual, scale=residual.scale / divisor)


def rotation(size: int) -> Basis:
    """Return a Hadamard rotation. Any odd factor of `size` gets a Hartley matrix, which is nearly as flat."""
    twos = size & -size
    inner = gcd(twos, 1 << size.bit_length() // 2)
    odd = size // twos
    angles = 2 * np.pi * np.outer(np.arange(odd), np.arange(odd)) / odd
    outer = np.kron(np.cos(angles) + np.sin(angles), hadamard(twos // inner)) / np.sqrt(size // inner)
    return Basis(outer=outer.astype(np.float32), inner=(hadamard(inner) / np.sqrt(inner)).astype(np.float32))


def signs(size: int) -> Array:
    """Return random signs, which keep any regular pattern from lining up with a row of the rotation."""
    return np.random.default_rng(size).choice(np.array([-1, 1], np.float32), size)


def dense(basis: Basis, size: int) -> Array:
    """Return the basis's rotation alone, as a matrix."""
    return Basis(outer=basis.outer, inner=basis.inner).to_graph(np.eye(size, dtype=np.float32))


def read_through(basis: Basis, matrix: Array) -> Array:
    """Return the [in, out] matrix that gives from the graph's tensor what `matrix` gives from the checkpoint's."""
    if basis.scale is not None:
        matrix = matrix / basis.scale.reshape(-1, 1)
    if basis.order is not None:
        matrix = matrix[basis.order.astype(int)]
    if basis.outer is None or basis.inner is None:
        return matrix
    columns = matrix.shape[1]
    rotated = basis.inner.T @ matrix.reshape(-1, len(basis.inner), columns)
    return (basis.outer.T @ rotated.reshape(-1, len(basis.outer), len(basis.inner) * columns)).reshape(matrix.shape)
