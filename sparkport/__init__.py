"""Take a small language model to Qualcomm's Hexagon NPU, and prove that it is still the same model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

# In a clone, links put the top-level folders inside this package. Git for Windows makes them text files.
if Path(__file__).with_name("runtime").is_file():
    __path__.append(str(Path(__file__).parents[1]))

from sparkport.runtime.errors import SparkportError

if TYPE_CHECKING:
    from sparkport.runtime.generate.model import Model
    from sparkport.runtime.package.model import PackageModel

__all__ = ["SparkportError", "load"]
__version__ = "0.3.0"

# onnxruntime holds an uploader, and reads this as it loads. Workers and devices import this file too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def load(bundle: str | Path, backend: str = "cpu", soc: str | None = None) -> "Model | PackageModel":
    """Open a bundle of a whole model, or a package, for `logits` and `generate`. A package runs in genai."""
    from sparkport.export.genai.package import Package, open_folder
    from sparkport.runtime.backends.choice import backend_for
    from sparkport.runtime.generate.model import Model

    if isinstance(opened := open_folder(bundle), Package):
        return opened.load(backend, soc)
    opened.require_whole()
    return Model(opened, backend_for(opened, backend, soc))
