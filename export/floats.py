"""Export float slices, as a bundle or as one ONNX file."""

import tempfile
from functools import partial
from pathlib import Path

import onnx_ir as ir

from sparkport.export.builder import as_model, bind
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.plan import Planned, plan_slices
from sparkport.export.staging import Finisher, staging
from sparkport.export.weights import Weights, head_names, query_bases
from sparkport.export.writer import DataFile, SliceWriter, save_graph
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.bundle.signature import Geometry, Signature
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
                    writer.add_bases(query_bases(weights.spec, layer))
                written = writer.finish(partial(_graph, settings, writer.data, simplify))
                part = stage.finish(written, writer.data.record())
            slices.append(part)
        stage.assemble(weights, settings, slices)
        return stage.publish(finisher)


def export_graph(weights: Weights, settings: Settings, out: Path, *, simplify: bool = False) -> list[Path]:
    """One decode graph of all the layers, and its data file."""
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
        for name in weights.spec.layer_shapes(layer):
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
    """The weights are inputs still, so onnxsim does not load them and no size is too large for it."""
    try:
        import onnxsim
    except ImportError:
        raise SparkportError("--simplify needs onnxsim. Run `pip install onnxsim`, or leave the flag out.") from None
    for value in graph.inputs:
        if value.name in data.tensors:
            value.shape = ir.Shape(data.tensors[value.name].shape.numpy())
    simple, _ = onnxsim.simplify(ir.to_proto(as_model(graph)))
    return ir.from_proto(simple).graph
