"""The stages around the head: from the last slice's output to the scores that genai samples from."""

import onnx_ir as ir

from sparkport.export.genai import legacy
from sparkport.export.genai.layout import Layout
from sparkport.export.genai.stage import HostGraph, Stage
from sparkport.export.genai.tables import look_up
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import Embedding, GraphKey, Manifest
from sparkport.runtime.engine.head import CANDIDATES

SCORES = "scores"


def pick(layout: Layout, data: DataFile) -> Stage:
    """The head takes only the prompt's last token."""
    g, head = HostGraph("pick", data), layout.slices[-1]
    port = layout.ports(head, layout.token)["x"]
    dtype = layout.bundle.encoding(head, port.stage).dtype
    x = g.input("x", dtype, (1, layout.prompt.tokens, layout.spec.hidden))
    last = g.Sub(g.Size(g.input("tokens", "int64", ("count",))), [1])
    g.output("hidden", g.Gather(x, last, axis=1), dtype, port.shape)
    return g.save([layout.prompt], last_chunk_only=True, forward={"hidden": "x"})


def finish(layout: Layout, key: GraphKey, manifest: Manifest, data: DataFile) -> Stage:
    """Turn the head's codes into float scores. `manifest` names the package's tables."""
    g, bundle, head = HostGraph(f"finish_{key.role}", data), layout.bundle, layout.slices[-1]
    encoding = bundle.encoding(head, "logits")
    scores = g.decode(g.input("logits", encoding.dtype, (1, layout.spec.vocab)), encoding)
    if manifest.head_table:
        scores = _rescored(g, layout, manifest.head_table, scores)
    if cap := layout.spec.logit_cap:
        scores = g.Mul(g.Tanh(g.Div(scores, cap)), cap)
    scores = legacy.first_scores(g, layout, scores)
    shape = (1, 1, layout.spec.vocab)
    g.output(SCORES, g.Reshape(scores, shape), "float32", shape)
    return g.save([key], last_chunk_only=True)


def _rescored(g: HostGraph, layout: Layout, table: Embedding, rough: ir.Value) -> ir.Value:
    """Score the best candidates again exactly, as the runtime's `head_logits` does."""
    bundle, spec, head = layout.bundle, layout.spec, layout.slices[-1]
    port = layout.ports(head, layout.token)["x"]
    encoding = bundle.encoding(head, port.stage)
    x = g.decode(g.input("x", encoding.dtype, port.shape), encoding)
    x = g.to_checkpoint(x, bundle.basis(head, port.stage), [spec.hidden])
    normed = g.RMSNormalization(x, g.table("head_gain", bundle.table(head, "head_gain")), epsilon=spec.eps)
    _, best = g.TopK(rough, [min(CANDIDATES, spec.vocab)], sorted=0, outputs=2)
    exact = g.MatMul(look_up(g, table, (spec.vocab, spec.hidden), best), normed)
    return g.ScatterElements(rough, best, exact, axis=1)
