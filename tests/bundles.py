"""Shortcuts that tests of several packages share."""

import json
import shutil

import onnx

from sparkport.export.floats import export_bundle
from sparkport.export.weights import CheckpointWeights
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.manifest import Settings


def float_bundle(folder, out, **settings):
    checkpoint = open_checkpoint(str(folder))
    chosen = Settings(**{"layers": (0, checkpoint.spec.layers), "head": True, **settings})
    return export_bundle(CheckpointWeights(checkpoint, chosen), chosen, out)


def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


def manifest(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def edit_manifest(bundle, change):
    data = manifest(bundle)
    change(data)
    (bundle / "manifest.json").write_text(json.dumps(data))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ports(path):
    """Each input and output of an ONNX file, with its type and shape."""
    graph = onnx.load(path, load_external_data=False).graph
    return {
        value.name: (
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            [dim.dim_value for dim in value.type.tensor_type.shape.dim],
        )
        for value in [*graph.input, *graph.output]
    }
