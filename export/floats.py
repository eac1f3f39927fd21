"""Export float slices, as a bundle or as one ONNX file."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sparkport.export.biases import key_mean
from sparkport.export.builder import as_model, bind
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.plan import Planned, plan_slices
from sparkport.export.staging import Finisher, staging
from sparkport.export.tables import add_tables
from sparkport.export.weights import Weights, folded_bases, head_names, layer_names
from sparkport.export.writer import DataFile, SliceWriter, save_graph
from sparkport.runtime.bundle.basis import Basis
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.bundle.signature import Geometry, Signature, cache_stages
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import check_writable
from sparkport.runtime.progress import track


def export_bundle(
    weights: Weights, settings: Settings, out: Path, *, simplify: bool = False, finisher: Finisher = None
) -> Bundle:
    plan = plan_slices(weights.spec, settings)
    with staging(out, weights.source, settings, simplify) as stage:
        slices = []
        for planned in track(plan, "Exporting slices"):
            part = stage.finished(planned.name)
            if part is None:
                writer = SliceWriter(stage.folder, weights.spec, settings, planned)
                _fill(writer.data, weights, planned, settings)
                for layer in planned.layers:
                    writer.add_bases(folded_bases(weights.spec, layer))
                    if settings.centre_keys:
                        centred = Basis(offset=key_mean(weights, layer, settings))
                        writer.data.add(f"layer{layer}.k_centred.mean", np.asarray(centred.offset, np.float16))
                        writer.add_bases(
                            {f"layer{layer}.k_centred": centred, cache_stages(weights.spec, layer)[0]: centred}
                        )
                written = writer.finish(partial(_graph, settings, writer.data, simplify))
                part = stage.finish(written, writer.data.record())
            slices.append(part)
        stage.assemble(weights, settings, slices)
        add_tables(stage.folder, weights)
        return stage.publish(finisher)


def export_graph(weights: Weights, settings: Settings, out: Path, *, simplify: bool = False) -> list[Path]:
    """Write one decode graph of all the layers, and its data file."""
    files = [out.with_name(out.name + ".data"), out]
    for file in files:
        check_writable(file)
    out.parent.mkdir(parents=True, exist_ok=True)
    planned = Planned(settings.layer_range, settings.head)
    signature = Signature(Geometry(weights.spec, settings.context, settings.cache_layout), planned.layers, planned.head)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        data = DataFile(Path(scratch) / files[0].name)
        _fill(data, weights, planned, settings)
        save_graph(_graph(settings, data, simplify, signature), Path(scratch) / out.name)
        for file in files:
            (Path(scratch) / file.name).replace(file)
    return files[::-1]


def _fill(data: DataFile, weights: Weights, planned: Planned, settings: Settings) -> None:
    dtype = "float16" if settings.recipe == "fp16" else "float32"
    for layer in track(planned.layers, "Writing layers"):
        for name in layer_names(weights.spec, layer):
            data.add(name, weights.tensor(name).astype(dtype, copy=False))
    for name in head_names(weights.spec) if planned.head else ():
        data.add(name, weights.tensor(name).astype(dtype, copy=False))


def _graph(settings: Settings, data: DataFile, simplify: bool, signature: Signature) -> ir.Graph:
    graph: ir.Graph = slice_graph(signature, Form.of(settings))
    if simplify:
        graph = _simplified(graph, data)
    bind(graph, data.tensors)
    return graph


def _simplified(graph: ir.Graph, data: DataFile) -> ir.Graph:
    """Run onnxsim while the weights are still inputs, so that it does not load them and no size is too large."""
    try:
        import onnxsim
    except ImportError:
        raise SparkportError("--simplify needs onnxsim. Run `pip install onnxsim`, or leave the flag out.") from None
    for value in graph.inputs:
        if value.name in data.tensors:
            value.shape = ir.Shape(data.tensors[value.name].shape.numpy())
    simple, _ = onnxsim.simplify(ir.to_proto(as_model(graph)))
    return ir.from_proto(simple).graph
