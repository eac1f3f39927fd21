"""Slices with a recipe's ops and formats but made-up numbers, to be costed before there are any weights."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sparkport.calibration.qdq.graph import quantise_graph
from sparkport.calibration.qdq.ranges import Ranges, choose_encodings
from sparkport.calibration.qdq.rounding import Rounded, weight_format
from sparkport.calibration.qdq.weights import WeightPacker, matrix_stage
from sparkport.calibration.recipe import Recipe
from sparkport.export.builder import bind
from sparkport.export.description import Description
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.plan import Planned, plan_slices
from sparkport.export.writer import SliceWriter
from sparkport.runtime.bundle.manifest import GraphKey, Settings, Slice
from sparkport.runtime.bundle.signature import Signature
from sparkport.runtime.bundle.spec import Spec
from sparkport.runtime.npu.estimate import Estimate, estimate_slices


def estimate_sketch(name: str, spec: Spec, settings: Settings, recipe: Recipe) -> Estimate:
    with tempfile.TemporaryDirectory(prefix="sparkport-") as scratch:
        slices: list[Slice] = []
        written: dict[object, Slice] = {}
        alike: dict[str, Slice] = {}
        for planned in plan_slices(spec, settings):
            signature = settings.signature(spec, planned.layers, planned.head, settings.graphs["decode"])
            stages = slice_graph(signature, Form.of(settings)).stages
            weights = tuple((weight.shape, recipe.bits(matrix_stage(name))) for name, weight in stages.weights.items())
            shape = tuple(spec.kinds[layer] for layer in planned.layers), weights
            if shape not in written:
                written[shape] = _sketch_slice(Path(scratch), spec, settings, recipe, planned, stages)
            part = alike[planned.name] = written[shape]
            graphs = {key: graph.replace(file=planned.graph_file(key)) for key, graph in part.graphs.items()}
            slices.append(part.replace(name=planned.name, graphs=graphs))

        def path(part: Slice, key: GraphKey) -> Path:
            return Path(scratch, alike[part.name].graphs[key.name].file)

        return estimate_slices(spec, settings, slices, path, model=name, random_weights=True)


def _sketch_slice(
    folder: Path, spec: Spec, settings: Settings, recipe: Recipe, planned: Planned, stages: Description
) -> Slice:
    writer, form, random = SliceWriter(folder, spec, settings, planned), Form.of(settings), np.random.default_rng(0)
    packer = WeightPacker(writer.data)
    for name, weight in stages.weights.items():
        shape = weight.shape
        if not recipe.quantised:
            writer.data.add(
                name, (random.random(shape, np.float32) - 0.5).astype("float16" if form.half else "float32")
            )
        elif weight.role != "matrix":
            packer.constant(name, random.random(shape, np.float32) + 0.5, weight.role)
        else:
            block = weight_format(shape, recipe.bits(matrix_stage(name)), recipe.block).block
            codes = random.integers(*((-8, 8) if block else (-127, 128)), shape, np.int8)
            blocks = random.integers(1, 17, (shape[0] // block, shape[1]), np.uint8) if block else None
            packer.matrix(name, Rounded(codes, random.uniform(1e-4, 2e-4, shape[1]).astype(np.float32), blocks))
    # Ranges differ, as real ones do: equal ones would let the compiler drop conversions.
    ranges = Ranges({name: random.uniform(4, 9) for name in stages})
    tokens = recipe.calibration_tokens(spec)
    encodings = choose_encodings(stages, ranges, recipe, tokens, {}) if recipe.quantised else {}

    def build(signature: Signature) -> ir.Graph:
        floats = slice_graph(signature, form)
        if recipe.quantised:
            return quantise_graph(floats, encodings, writer.data.tensors)
        bind(floats, writer.data.tensors)
        return floats

    return writer.finish(build, encodings=encodings, quantised_weights=packer.formats)
