"""Slices with a recipe's ops and formats but made-up numbers, to be costed before there are any weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibration.qdq import quantise_graph
from calibration.ranges import choose_encodings
from calibration.recipe import Recipe
from calibration.rounding import BLOCK, Rounded
from calibration.storing import WeightStore, matrix_stage
from export.builder import bind, stage_of
from export.graph import head_pieces, slice_graph
from export.layer import Form, product_block
from export.plan import Planned, plan_slices
from export.store import SliceWriter
from runtime.estimate import Estimate, estimate_slices
from runtime.manifest import Role, Settings, Slice
from runtime.signature import Signature
from runtime.spec import Spec


def estimate_sketch(name: str, spec: Spec, settings: Settings, recipe: Recipe) -> Estimate:
    with tempfile.TemporaryDirectory(prefix="sparkport-") as scratch:
        slices: list[Slice] = []
        written: dict[object, Slice] = {}
        alike: dict[str, Slice] = {}
        for planned in plan_slices(spec, settings):
            bits = tuple(recipe.bits(matrix_stage(weight)) for weight, _ in _shapes(spec, planned))
            shape = planned.head, tuple(spec.kinds[layer] for layer in planned.layers), bits
            if shape not in written:
                written[shape] = _sketch_slice(Path(scratch), spec, settings, recipe, planned)
            part = alike[planned.name] = written[shape]
            graphs = {role: graph.replace(file=planned.graph_file(role)) for role, graph in part.graphs.items()}
            slices.append(part.replace(name=planned.name, graphs=graphs))

        def path(part: Slice, role: Role) -> Path:
            return Path(scratch, alike[part.name].graphs[role].file)

        return estimate_slices(spec, settings, slices, path, model=name, random_weights=True)


def _sketch_slice(folder: Path, spec: Spec, settings: Settings, recipe: Recipe, planned: Planned) -> Slice:
    writer, form, random = SliceWriter(folder, spec, settings, planned), Form.of(settings), np.random.default_rng(0)
    store, graph = WeightStore(writer.data), slice_graph(Signature(writer.geometry, planned.layers, planned.head), form)
    needed = {value.name for value in graph.inputs}
    for name, shape in _shapes(spec, planned):
        if name not in needed:
            continue
        if not recipe.quantised:
            writer.data.add(
                name, (random.random(shape, np.float32) - 0.5).astype("float16" if form.half else "float32")
            )
        elif len(shape) != 2 or name.endswith(".matrix"):
            store.constant(name, random.random(shape, np.float32) + 0.5)
        else:
            blocked = recipe.bits(matrix_stage(name)) == 4 and shape[0] % BLOCK == 0
            codes = random.integers(*((-8, 8) if blocked else (-127, 128)), shape, np.int8)
            blocks = random.integers(1, 17, (shape[0] // BLOCK, shape[1]), np.uint8) if blocked else None
            store.matrix(name, Rounded(codes, random.uniform(1e-4, 2e-4, shape[1]).astype(np.float32), blocks))
    # Ranges differ, as real ones do: equal ones would let the compiler drop conversions.
    peaks = {stage_of(value): random.uniform(4, 9) for node in graph for value in node.outputs}
    peaks[stage_of(graph.inputs[0])] = 5.0
    encodings = choose_encodings(graph, peaks, recipe, recipe.calibration_tokens, {}) if recipe.quantised else {}

    def build(signature: Signature) -> ir.Graph:
        floats = slice_graph(signature, form)
        if recipe.quantised:
            return quantise_graph(floats, encodings, writer.data.tensors)
        bind(floats, writer.data.tensors)
        return floats

    return writer.finish(build, encodings=encodings, quantised_weights=store.formats)


def _shapes(spec: Spec, planned: Planned) -> Iterator[tuple[str, tuple[int, ...]]]:
    for layer in planned.layers:
        yield from ((name, shape[::-1]) for name, shape in spec.layer_shapes(layer).items())
        added = {
            "q_scaled.factor": (spec.heads, 1, spec.head_dim),
            "k_centred.mean": (spec.kv_heads, 1, spec.head_dim),
            "k_scaled.factor": (spec.kv_heads, 1, spec.head_dim),
            "qk_mix.matrix": (spec.head_dim, spec.head_dim),
            "mlp_mix.matrix": (product_block(spec), product_block(spec)),
        }
        yield from ((f"layer{layer}.{name}", shape) for name, shape in added.items())
    yield "final_norm.weight", (spec.hidden,)
    yield from ((name, (spec.hidden, rows.stop - rows.start)) for name, rows in head_pieces(spec).items())
