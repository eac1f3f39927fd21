"""Run a float layer's graph in torch, for the gradient at each of its matrices. onnxruntime only goes forwards."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from sparkport.calibration.products import has_fast_types, is_large, tensor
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
    "MatMul": lambda x, y: (x.to(y.dtype) @ y).float(),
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


class Backward:
    """One layer's graph with its `weights`, ready to take gradients back through it."""

    def __init__(self, graph: DescribedGraph, weights: Tensors) -> None:
        constants = {name: value.const_value for name, value in graph.initializers.items()}
        self._fixed = {name: torch.tensor(value.numpy()) for name, value in constants.items() if value is not None}
        self._fixed |= {name: tensor(weight) for name, weight in weights.items()}
        self._graph = graph
        self._matrices = {name for name, weight in graph.stages.weights.items() if weight.role == "matrix"}
        for name in self._matrices & weights.keys():
            if is_large(weights[name].shape) and has_fast_types():
                self._fixed[name] = self._fixed[name].bfloat16()

    def __call__(self, feeds: Tensors, gradient: Array) -> tuple[Array, Mapping[str, tuple[Array, Array]]]:
        """Return the gradient at the layer's input, and each matrix's inputs with the gradient at its outputs."""
        values = self._fixed | {name: tensor(array) for name, array in feeds.items()}
        with torch.enable_grad():
            values["x"].requires_grad_()
            products = dict(self._forward(values))
            outputs = [values["x"], *(output for _, output in products.values())]
            before, *found = torch.autograd.grad(values["hidden"], outputs, torch.from_numpy(gradient))
        pairs = zip(products.items(), found, strict=True)
        return before.numpy(), {name: (x.detach().numpy()[0], g.numpy()[0]) for (name, (x, _)), g in pairs}

    def _forward(self, values: dict[str, torch.Tensor]) -> Iterator[tuple[str, tuple[Any, Any]]]:
        for node in self._graph:
            names = [str(value.name) for value in node.inputs if value is not None]
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            result = _OPS[node.op_type](*(values[name] for name in names), **attributes)
            results = result if isinstance(result, tuple) else [result]
            values.update(zip((str(value.name) for value in node.outputs), results, strict=True))
            if names[-1] in self._matrices:
                yield names[-1], (values[names[0]], result)
