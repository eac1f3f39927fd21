"""Open a back end for a bundle."""

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.npu.compiler import check_bundle_runs


def backend_for(bundle: Bundle, name: str, soc: str | None = None) -> Backend:
    """The chip is the bundle's, unless `soc` names another."""
    soc = soc or bundle.settings.soc
    if soc and name != "cpu":
        check_bundle_runs(bundle, find_chip(soc))
    backend = open_backend(name, soc)
    if backend.device.soc and not soc:  # only the device could say which chip it has
        try:
            check_bundle_runs(bundle, find_chip(backend.device.soc))
        except SparkportError:
            backend.close()
            raise
    return backend
