"""Open a back end for a bundle."""

from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.base import Backend, Device
from sparkport.runtime.backends.common.identity import loadable_binary
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.npu.compiler import check_bundle_runs


def backend_for(bundle: Bundle, name: str, soc: str | None = None) -> Backend:
    """Open a back end that can run the bundle, for the bundle's chip unless `soc` names another."""
    wanted = soc or bundle.settings.soc
    if name == "cpu":
        bundle.require_weights()
    elif wanted:
        check_bundle_runs(bundle, find_chip(wanted))
    backend = open_backend(name, wanted, by_user=bool(soc))
    try:
        if backend.device.soc:  # it may be that only the device could say which chip it has
            check_bundle_runs(bundle, find_chip(backend.device.soc))
            _check_binaries_suffice(bundle, backend.device)
    except SparkportError:
        backend.close()
        raise
    return backend


def _check_binaries_suffice(bundle: Bundle, device: Device) -> None:
    graphs = (graph for part in bundle.manifest.slices for graph in bundle.graphs(part))
    if bundle.manifest.left_out and not all(loadable_binary(graph, device) for graph in graphs):
        raise SparkportError(
            f"{bundle.folder} holds only context binaries for {bundle.settings.soc}, which this device cannot load "
            "(the emulator loads none with shared weights). Use that chip, or the bundle that it was packaged from."
        )
