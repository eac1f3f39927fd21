"""Plant faults in a copy of a bundle, and record its hashes again so that only running it can find them."""

import json
import shutil

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

from sparkport.runtime.bundle.bundle import Bundle, record_files, write_manifest


def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "bundle")


def reseal(folder, **changes):
    manifest = Bundle(folder).manifest.replace(**changes)
    write_manifest(folder, manifest.replace(files=record_files(folder, manifest.files)))
    return folder


def edit_graphs(folder, edit, roles=("decode", "prefill"), part=0):
    manifest = Bundle(folder).manifest
    for role in roles:
        path = folder / manifest.slices[part].graphs[role].file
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


def garble(port, first=None, last=None):
    """Move a port's channels on by one: at these positions, which the graph counts in its mask, or else at all."""

    def edit(graph):
        [value] = [value for value in (*graph.input, *graph.output) if value.name == port]
        kind, shape = value.type.tensor_type.elem_type, [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        is_input, nodes = value in graph.input, []
        sound, garbled = (port, "garbled") if is_input else ("sound", port)
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [(garbled if is_input else sound) if name == port else name for name in names]

        def op(name, *inputs, out=None, **attributes):
            out = out or f"fault{len(nodes)}"
            for i, given in enumerate(inputs):
                if not isinstance(given, str):
                    graph.initializer.append(numpy_helper.from_array(np.asarray(given), f"{out}.{i}"))
            inputs = [given if isinstance(given, str) else f"{out}.{i}" for i, given in enumerate(inputs)]
            nodes.append(helper.make_node(name, inputs, [out], **attributes))
            return out

        shifted = np.roll(np.arange(shape[-1]), 1)
        if first is None and not is_input:  # no casts, since the runtime also runs this graph with float outputs
            op("Gather", sound, shifted, out=garbled, axis=-1)
        else:
            plain = op("Cast", sound, to=TensorProto.FLOAT)
            result = op("Gather", plain, shifted, axis=-1)
            if first is not None:
                seen = op("ReduceSum", op("Sign", op("Cast", "mask_full", to=TensorProto.FLOAT)), [-1])
                seen = op("Reshape", seen, [-1, 1])
                inside = op("And", op("Greater", seen, np.float32(first)), op("Less", seen, np.float32(last + 2)))
                result = op("Where", inside, result, plain)
            op("Cast", result, out=garbled, to=kind)
        ordered = [*nodes, *graph.node] if is_input else [*graph.node, *nodes]
        graph.CopyFrom(helper.make_graph(ordered, graph.name, graph.input, graph.output, graph.initializer))

    return edit


def edit_table(folder, part, name, change):
    path = folder / Bundle(folder).manifest.slices[part].tables
    tables = load_file(path)
    save_file(tables | {name: np.ascontiguousarray(change(tables[name].copy()))}, path)
    return reseal(folder)


def edit_tokenizer(folder, change):
    manifest, data = Bundle(folder).manifest, json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    change(data)
    (folder / "tokenizer.json").write_text(json.dumps(data))
    write_manifest(folder, manifest.replace(files=record_files(folder, manifest.files)))
    return folder


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def rehash(folder):
    """As if the writer itself had made the mistake."""
    data = json.loads((folder / "sparkport_package.json").read_text())
    for name, file in data["files"].items():
        file.update(record_files(folder, [name])[name].model_dump())
    (folder / "sparkport_package.json").write_text(json.dumps(data))


def edit_json(path, change):
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


def without_stage(name):
    return lambda folder: edit_json(
        folder / "genai_config.json", lambda c: c["model"]["decoder"]["pipeline"][0].pop(name)
    )


def ignore_tree(graph):
    """Whatever the masks say of the new tokens, let each see all that come before it."""
    nodes = []
    for port in (port for port in graph.input if port.name.startswith("mask")):
        _, _, tokens, keys = (dim.dim_value for dim in port.type.tensor_type.shape.dim)
        seen = np.pad(np.tri(tokens, dtype=bool), ((0, 0), (keys - tokens, 0)))
        names = [f"{port.name}.{name}" for name in ("seen", "shown", "given", "either", "causal")]
        graph.initializer.extend(map(numpy_helper.from_array, (seen, np.float32(65535)), names))
        for node in graph.node:
            node.input[:] = [names[4] if name == port.name else name for name in node.input]
        nodes += [
            helper.make_node("Cast", [port.name], [names[2]], to=TensorProto.FLOAT),
            helper.make_node("Where", names[:3], [names[3]]),
            helper.make_node("Cast", [names[3]], [names[4]], to=TensorProto.UINT16),
        ]
    graph.CopyFrom(helper.make_graph([*nodes, *graph.node], graph.name, graph.input, graph.output, graph.initializer))
