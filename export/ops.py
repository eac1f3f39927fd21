"""The steps that both halves of a layer are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from sparkport.export.builder import Builder, stage_of
from sparkport.export.description import Space
from sparkport.runtime.bundle.manifest import Gelu, Settings
from sparkport.runtime.bundle.signature import PortRole, Signature

# Found by trial with QNN's performance model, at Spark-1.7B's size.
_BANDS = {"w4a16": 4, "w4a16-fast": 2}


@dataclass(frozen=True)
class Form:
    """The choices that change a layer's ops."""

    gelu: Gelu = "exact"
    half: bool = False
    floats: bool = False
    balance_keys: bool = False
    mix_product: bool = False
    pad_rows: bool = False
    centre_keys: bool = False
    narrow_cache: bool = False
    bands: int = 1
    """A wide `down_proj` is summed in so many bands of rows. With 4-bit weights, decode then waits less for memory."""
    scores_by_head: frozenset[str] = frozenset()
    """The scopes of the layers whose scores are a tensor for each head, so that each can have a range of its own."""
    tuned: bool = False
    """Attention and the MLP are cut up as is cheapest on the NPU. No stage changes its values."""

    @classmethod
    def of(cls, settings: Settings) -> "Form":
        return cls(
            settings.gelu,
            settings.recipe == "fp16",
            floats=settings.kv_bits is None,
            balance_keys="balance_keys" in settings.methods,
            mix_product="mix_product" in settings.methods,
            pad_rows=settings.pad_rows,
            centre_keys=settings.centre_keys,
            narrow_cache=settings.kv_bits == 8,
            bands=_BANDS.get(settings.recipe, 1),
            tuned=True,
        )

    @property
    def joined(self) -> "Form":
        """The same stages, each in one tensor."""
        return replace(self, tuned=False)


class Ops(Builder):
    def __init__(self, signature: Signature, form: Form) -> None:
        super().__init__(signature.inputs, ir.DataType.FLOAT16 if form.half else ir.DataType.FLOAT)
        self.signature = self.graph.signature = signature
        self.form, self.tokens = form, signature.tokens
        self.geometry, self.spec = signature.geometry, signature.geometry.spec

    def ports(self, role: PortRole, **facts: object) -> list[ir.Value]:
        """Return the graph's inputs that `Signature.ports` finds."""
        return [self.inputs[port.name] for port in self.signature.ports(role, **facts)]

    def within(self, space: Space, x: ir.Value) -> ir.Value:
        self.describe(x, space=space)
        return x

    def copy(self, x: ir.Value, original: ir.Value, **facts: object) -> ir.Value:
        """Say that `x` has the values of `original`, in another basis or encoding."""
        source = self.stages[stage_of(original)]
        self.describe(x, copy_of=source.copy_of or source.name, space=source.space, **facts)
        return x

    def add_to_stream(self, stage: str, x: ir.Value, branch: ir.Value) -> ir.Value:
        total = self.within("stream", self.op("Add", stage, x, branch))
        self.describe(branch, added_to=(stage_of(x), stage_of(total)))
        return total

    def by_head(self, x: ir.Value, rows: int, heads: int) -> ir.Value:
        """Turn [1, rows, width] into [1, heads, rows, size]."""
        if rows == 1:
            return self.with_heads(self.reshape(x, 1, heads, 1, -1), heads)
        return self.with_heads(self.move("Transpose", self.reshape(x, 1, rows, heads, -1), perm=[0, 2, 1, 3]), heads)

    def total(self, stage: str, parts: Sequence[ir.Value]) -> ir.Value:
        if len(parts) == 1:
            return self.op("Identity", stage, parts[0])
        total = parts[0]
        for i, part in enumerate(parts[1:], 2):
            total = self.op("Add", stage if i == len(parts) else f"{stage}/sum{i}", total, part)
        return total

    def norm(self, stage: str, x: ir.Value, width: int, *, gain: bool = True) -> ir.Value:
        weight = self.weight(f"{stage}.weight", width) if gain else self.constant([1] * width, self.dtype)
        return self.op("RMSNormalization", stage, x, weight, axis=-1, epsilon=self.spec.eps)

    def project(self, stage: str, x: ir.Value, inputs: int, outputs: int, *, bias: bool = False) -> ir.Value:
        matrix = self.weight(f"{stage}.weight", inputs, outputs, role="matrix")
        product = self.op("MatMul", f"{stage}/product" if bias else stage, x, matrix)
        if bias:
            product = self.op("Add", stage, product, self.weight(f"{stage}.bias", outputs))
            self.describe(product, biased=True)
        return product

    def activate(self, stage: str, x: ir.Value, function: str) -> ir.Value:
        if function == "sigmoid":
            return self.op("Sigmoid", stage, x)
        own = {"gelu": "exact", "gelu_tanh": "tanh"}.get(function)
        form = own and (own if self.form.gelu == "exact" else self.form.gelu)
        if form in ("exact", "tanh"):
            result = self.op("Gelu", stage, x, approximate="tanh" if form == "tanh" else "none")
        else:
            steep = self.op("Mul", f"{stage}_steep", x, self.constant([1.702], self.dtype)) if form else x
            result = self.op("Mul", stage, x, self.op("Sigmoid", f"{stage}_sigmoid", steep))
        self.describe(result, approximate=form != own)
        return result
