"""Take a small language model to Qualcomm's Hexagon NPU, and prove that it is still the same model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.errors import SparkportError
    from runtime.model import Model

__all__ = ["SparkportError", "load"]
__version__ = "0.1.0"


def load(bundle: str | Path, backend: str = "cpu") -> "Model":
    """Open a bundle of a whole model for `logits` and `generate`."""
    from sparkport.shadowing import check_packages

    check_packages()
    from runtime.bundle import Bundle
    from runtime.model import Model
    from sparkport.backend import backend_for

    opened = Bundle(bundle)
    opened.require_whole()
    return Model(opened, backend_for(opened, backend))


def __getattr__(name: str) -> Any:
    # Imported late, so that a user's own runtime.py is reported rather than imported.
    if name == "SparkportError":
        from sparkport.shadowing import check_packages

        check_packages()
        from runtime.errors import SparkportError

        return SparkportError
    raise AttributeError(f"module 'sparkport' has no attribute {name!r}")
