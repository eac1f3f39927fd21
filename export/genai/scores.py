"""The pipeline models around the head, which turn the last slice's output into the scores that genai samples from."""

import onnx_ir as ir

from sparkport.export.genai import legacy
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.stage import HostGraph, Operand, PipelineStage
from sparkport.export.genai.tables import look_up
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import GraphKey, Manifest
from sparkport.runtime.engine.head import CANDIDATES

SCORES = "scores"


def pick(layout: PackageLayout, data: DataFile) -> PipelineStage:
    """Pick the prompt's last token, which is all that the head takes."""
    g, head = HostGraph("pick", data), layout.slices[-1]
    port = layout.ports(head, layout.decode)["x"]
    dtype = layout.bundle.encoding(head, port.stage).dtype
    x = g.input("x", dtype, (1, layout.prompt.tokens, layout.spec.hidden))
    last = g.Sub(g.Size(g.input("tokens", "int64", ("count",))), [1])
    g.output("hidden", g.Gather(x, last, axis=1), dtype, port.shape)
    return g.save([layout.prompt], last_chunk_only=True, forward={"hidden": "x"})


def finish(layout: PackageLayout, key: GraphKey, manifest: Manifest, data: DataFile) -> PipelineStage:
    """Give genai the logits of the last token."""
    g, shape = HostGraph(f"finish_{key.role}", data), (1, 1, layout.spec.vocab)
    logits = HeadRows(g, layout, manifest, 1).logits(g, 0)
    g.output(SCORES, g.Reshape(legacy.first_scores(g, layout, logits), shape), "float32", shape)
    return g.save([key], last_chunk_only=True)


class HeadRows:
    """A graph's inputs for some rows of the head's codes. `manifest` names the package's tables."""

    def __init__(self, g: HostGraph, layout: PackageLayout, manifest: Manifest, rows: int) -> None:
        self._bundle, self._spec, self._head = layout.bundle, layout.spec, layout.slices[-1]
        self._table, self._stage = manifest.head_table, layout.ports(self._head, layout.decode)["x"].stage
        self._encoding, self._x_encoding = (layout.bundle.encoding(self._head, s) for s in ("logits", self._stage))
        self._codes = g.input("logits", self._encoding.dtype, (rows, self._spec.vocab))
        self._x = self._table and g.input("x", self._x_encoding.dtype, (1, rows, self._spec.hidden))

    def logits(self, g: HostGraph, row: Operand) -> ir.Value:
        """Return one row's float32 [vocab], as the runtime's `head_logits` does."""
        bundle, spec = self._bundle, self._spec
        logits = g.decode(g.Gather(self._codes, row), self._encoding)
        if self._x:
            x = g.decode(g.Gather(self._x, row, axis=1), self._x_encoding)
            x = g.to_checkpoint(x, bundle.basis(self._head, self._stage), [spec.hidden])
            gain = g.table("head_gain", bundle.table(self._head, "head_gain"))
            _, best = g.TopK(logits, [min(CANDIDATES, spec.vocab)], sorted=0, outputs=2)
            rows = look_up(g, self._table, (spec.vocab, spec.hidden), best)
            logits = g.ScatterElements(logits, best, g.MatMul(rows, g.RMSNormalization(x, gain, epsilon=spec.eps)))
        return g.Mul(g.Tanh(g.Div(logits, spec.logit_cap)), spec.logit_cap) if spec.logit_cap else logits
