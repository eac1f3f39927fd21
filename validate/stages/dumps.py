"""A stage in a file, for or from an outside oracle: npy, or raw little-endian float32, with positions first."""

from pathlib import Path

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.errors import SparkportError


def write_dump(path: Path, values: Array) -> None:
    values = np.ascontiguousarray(values, "<f4")
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        values.tofile(path)


def read_input(path: Path, width: int, tokens: int, origin: int) -> Array:
    """Read a layer's input from position `origin` on. The file may have a row for a fixed first token too."""
    try:
        with path.open("rb") as file:
            npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        values = np.load(path, "r") if npy else np.memmap(path, "<f4", "r")
    except (ValueError, EOFError):
        raise SparkportError(f"{path} is neither a whole npy file nor raw float32. Dump it again.") from None
    fitting = values.size in (tokens * width, (tokens - origin) * width) and (
        values.ndim < 2 or values.shape[-1] == width
    )
    if values.dtype.kind != "f" or not fitting:
        raise SparkportError(
            f"{path} holds {values.dtype} {list(values.shape)}, and the layer needs floats "
            f"[{tokens - origin}, {width}]: a row for each position from {origin}. "
            "Use the --prompt and --tokens that it was dumped with."
        )
    if not np.isfinite(values).all():
        raise SparkportError(f"{path} holds NaN or infinity. Start from an earlier layer.")
    return np.array(values, np.float32).reshape(-1, width)[origin - tokens :]
