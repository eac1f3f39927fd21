"""Undo what llama.cpp's converter does to Qwen3.5's tensors."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparkport.models.formats.mlx_gains import is_offset_gain, less_one
from sparkport.models.formats.reader import Tensor

JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
"""Newer files hold two matrices that read the same input as one."""


def as_published(name: str, tensor: Tensor, part: int | None, metadata: dict[str, Any]) -> Tensor:
    """Undo llama.cpp's changes to a tensor. `name` is transformers', and `part` picks one of two joined matrices."""
    if is_offset_gain(name):
        return less_one(tensor)
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return tensor
    keys, heads, inner = (metadata[f"qwen35.ssm.{key}"] for key in ("group_count", "time_step_rank", "inner_size"))
    per_head = any(piece in name for piece in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"))
    # transformers keeps the value heads of one key head together, and llama.cpp the first of each, then the second.
    order = np.arange(heads if per_head else inner).reshape(heads // keys, keys, -1).swapaxes(0, 1).ravel()
    if "out_proj" in name:
        return replace(tensor, read=lambda rows: tensor.read(rows)[:, order])
    # The value heads come last, after the queries and keys or after the other matrix.
    end = tensor.shape[0] - len(order) * (part == 0)
    places = np.concatenate([np.arange(0 if part == 1 else end - len(order)), end - len(order) + order])

    def read(rows: range) -> np.ndarray:
        wanted = places[rows.start : rows.stop]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        values = np.concatenate([tensor.read(range(run[0], run[-1] + 1)) for run in runs])
        with np.errstate(all="ignore"):  # the checkpoint refuses what is not finite
            return np.log(-values) if name.endswith("A_log") else values

    return replace(tensor, shape=(len(places), *tensor.shape[1:]), read=read)
