"""Run a float layer's graph in torch, for the gradient at each of its matrices. onnxruntime only goes forwards."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkport.export.description import DescribedGraph
from sparkport.runtime.bundle.encoding import Array, Tensors

_OPS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Div": torch.div,
    "Exp": torch.exp,
    "Gelu": functional.gelu,
    "Identity": lambda x: x,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Relu": torch.relu,
    "RMSNormalization": lambda x, gain, axis, epsilon: functional.rms_norm(x, x.shape[axis:], gain, epsilon),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "ScatterElements": lambda x, places, values, axis: x.scatter(axis, places, values),
    "Sigmoid": torch.sigmoid,
    "Slice": lambda x, start, stop, axis: x.narrow(int(axis), int(start), int(stop - start)),
    "Softmax": lambda x, axis: x.softmax(axis),
    "Split": lambda x, sizes, axis: x.split(sizes.tolist(), axis),
    "Sub": torch.sub,
    "TopK": lambda x, count, axis: x.topk(int(count), axis),
    "Transpose": lambda x, perm: x.permute(*perm),
}


def backward(graph: DescribedGraph, feeds: Tensors, gradient: Array) -> tuple[Array, Mapping[str, tuple[Array, Array]]]:
    """From the `gradient` at the layer's output: that at its input, and each matrix's inputs and outputs' gradient."""
    values = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in feeds.items()}
    constants = {name: value.const_value for name, value in graph.initializers.items()}
    values |= {name: torch.tensor(tensor.numpy()) for name, tensor in constants.items() if tensor is not None}
    with torch.enable_grad():
        values["x"].requires_grad_()
        products = dict(_forward(graph, values))
        outputs = [values["x"], *(output for _, output in products.values())]
        before, *found = torch.autograd.grad(values["hidden"], outputs, torch.from_numpy(gradient))
    pairs = zip(products.items(), found, strict=True)
    return before.numpy(), {name: (x.detach().numpy()[0], g.numpy()[0]) for (name, (x, _)), g in pairs}


def _forward(graph: DescribedGraph, values: dict[str, torch.Tensor]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    matrices = {name for name, weight in graph.stages.weights.items() if weight.role == "matrix"}
    for node in graph:
        names = [str(value.name) for value in node.inputs if value is not None]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        result = _OPS[node.op_type](*(values[name] for name in names), **attributes)
        results = result if isinstance(result, tuple) else [result]
        values.update(zip((str(value.name) for value in node.outputs), results, strict=True))
        if names[-1] in matrices:
            yield names[-1], (values[names[0]], result)
