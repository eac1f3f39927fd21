"""Take a small language model to Qualcomm's Hexagon NPU, and prove that it is still the same model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sparkport.runtime.errors import SparkportError

if TYPE_CHECKING:
    from sparkport.runtime.generate.model import Model

__all__ = ["SparkportError", "load"]
__version__ = "0.3.0"

# onnxruntime holds an uploader, and reads this as it loads. Workers and devices import this file too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def load(bundle: str | Path, backend: str = "cpu", soc: str | None = None) -> "Model":
    """Open a bundle of a whole model for `logits` and `generate`."""
    from sparkport.runtime.backends.choice import backend_for
    from sparkport.runtime.bundle.bundle import Bundle
    from sparkport.runtime.generate.model import Model

    opened = Bundle(bundle)
    opened.require_whole()
    return Model(opened, backend_for(opened, backend, soc))
