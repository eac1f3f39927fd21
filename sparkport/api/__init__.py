"""Every command as a function: its arguments first, and its flags as keywords.

Each returns a record whose JSON is what `--json` prints, and raises `SparkportError` for bad input.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkport import SparkportError, load

if TYPE_CHECKING:
    from sparkport.api.comparing import compare
    from sparkport.api.debugging import bisect, diff_hashes, stages
    from sparkport.api.devices import bench, doctor, examples
    from sparkport.api.estimating import estimate
    from sparkport.api.gating import gate
    from sparkport.api.generating import generate
    from sparkport.api.inspecting import info
    from sparkport.api.making import build, calibrate, compile, export
    from sparkport.api.packaging import package
    from sparkport.api.recording import activations, capture
    from sparkport.api.reporting import report
    from sparkport.api.scoring import evaluate, verify
    from sparkport.api.serving import serve

_FILES = {
    "comparing": "compare",
    "debugging": "bisect diff_hashes stages",
    "devices": "bench doctor examples",
    "estimating": "estimate",
    "gating": "gate",
    "generating": "generate",
    "inspecting": "info",
    "making": "build calibrate compile export",
    "packaging": "package",
    "recording": "activations capture",
    "reporting": "report",
    "scoring": "evaluate verify",
    "serving": "serve",
}
_HOMES = {name: file for file, names in _FILES.items() for name in names.split()}
__all__ = ["SparkportError", "load", *_HOMES]


def __getattr__(name: str) -> Any:
    """Import a function's file on first use, so that running a bundle needs none of the packages that build one."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
