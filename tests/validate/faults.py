"""Plant faults in a copy of a bundle, and record its hashes again so that only running it can find them."""

import shutil

import numpy as np
import onnx

from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest


def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "bundle")


def reseal(folder, **changes):
    manifest = Bundle(folder).manifest.replace(**changes)
    write_manifest(folder, manifest.replace(files=record_files(folder, manifest.files)))
    return folder


def edit_graphs(folder, edit, roles=("decode", "prefill")):
    manifest = Bundle(folder).manifest
    for role in roles:
        path = folder / manifest.slices[0].graphs[role].file
        model = onnx.load(path, load_external_data=False)
        edit(model.graph)
        path.write_bytes(model.SerializeToString())
    write_manifest(folder, manifest.replace(files=record_files(folder, manifest.files)))
    return folder


def scale_tensor(folder, name, factor):
    """Multiply a float32 tensor of the first slice's data file."""
    part = Bundle(folder).manifest.slices[0]
    graph = onnx.load(folder / part.graphs["decode"].file, load_external_data=False).graph
    place = {entry.key: entry.value for t in graph.initializer if t.name == name for entry in t.external_data}
    values = np.memmap(folder / part.weights, np.float32, "r+", int(place["offset"]), int(place["length"]) // 4)
    values *= factor
    values.flush()
    return reseal(folder)


def swap_readers(a, b):
    def edit(graph):
        for node in graph.node:
            node.input[:] = [{a: b, b: a}.get(name, name) for name in node.input]

    return edit


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
