"""A graph of the kind that bisect makes, and what the tests of every route share."""

import time

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

from sparkport.runtime.bundle.graph import Graph

TOKENS = [17, 250, 33, 41, 99, 120]
COS, SIN, SUM, DIFFERENCE = "layer3.q_rope/cos", "layer3.q_rope/sin", "layer3.q_rope", "layer3/q_rope"
WIDTH = 512


def write_graph(folder, seed=0):
    """Two inputs and two outputs of one shape and type, so that any mix-up gives wrong values. It has external data."""
    folder.mkdir(exist_ok=True)
    offsets = np.random.default_rng(seed).integers(30000, 35000, (1, WIDTH)).astype(np.uint16)
    nodes = [helper.make_node("DequantizeLinear", [name, "scale", "zero"], [f"{name}:f"]) for name in (SIN, COS, "w")]
    for op, left, right, out in (("Sub", SIN, COS, DIFFERENCE), ("Add", COS, "w", SUM)):
        nodes.append(helper.make_node(op, [f"{left}:f", f"{right}:f"], [f"{out}:f"], op.lower()))
        nodes.append(helper.make_node("QuantizeLinear", [f"{out}:f", "scale", "zero"], [out]))
    ports = [helper.make_tensor_value_info(n, onnx.TensorProto.UINT16, [1, WIDTH]) for n in (COS, SIN, SUM, DIFFERENCE)]
    constants = {"scale": np.array(0.01, np.float32), "zero": np.array(32768, np.uint16), "w": offsets}
    body = helper.make_graph(
        nodes, "g", ports[:2], ports[2:], [numpy_helper.from_array(v, k) for k, v in constants.items()]
    )
    model = helper.make_model(body, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    path, data = folder / "a $(touch pwned) 'b'.onnx", folder / "the weights.data"
    data.unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=256)
    return Graph(path, (data,))


def samples(count, seed=None):
    """New ones for each call unless seeded, so that no test meets the results that another one's failure kept."""
    rng = np.random.default_rng(seed)
    return [
        {name: rng.integers(25000, 40000, (1, WIDTH)).astype(np.uint16) for name in (SIN, COS)} for _ in range(count)
    ]


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    for a, b in zip(found, expected, strict=True):
        assert a.keys() == b.keys()
        for name in a:
            np.testing.assert_array_equal(a[name], b[name], strict=True)


def processes_in(folder):
    """The live processes whose working folder is `folder` or lies in it."""
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if (p.info["cwd"] or "").startswith(str(folder)) and p.info["status"] != "zombie"]


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.1)
    return False
