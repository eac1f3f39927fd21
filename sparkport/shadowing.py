"""Our packages have common names, which a user's own files can hide."""

from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("runtime", "models", "export", "calibration", "validate")


def check_packages() -> None:
    root = Path(__file__).resolve().parents[1]
    for name in PACKAGES:
        spec = find_spec(name)
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if found and Path(found).resolve().parent != root / name:
            raise ImportError(
                f"{found} shadows sparkport's own `{name}` package. Rename it, or run from another folder."
            )
