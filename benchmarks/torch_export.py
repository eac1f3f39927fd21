"""The baseline of `export_speed`: a plain torch module of Spark's decode step, traced by torch.onnx.export."""

import sys

import torch
from torch.nn import functional

from sparkport.models.checkpoint import Checkpoint
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.signature import Geometry, Signature


class DecodeStep(torch.nn.Module):
    def __init__(self, checkpoint: Checkpoint, signature: Signature) -> None:
        super().__init__()
        self.spec, self.names, self.count = checkpoint.spec, list(signature.inputs), len(signature.layers)
        for layer in signature.layers:
            for name in self.spec.layer_shapes(layer):
                self.register_buffer(name.split(".")[1] + str(layer), torch.from_numpy(checkpoint.weight(name)))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, spec, entries = dict(zip(self.names, tensors, strict=True)), self.spec, []
        x = inputs["x"]
        for i, kind in enumerate(spec.kinds[: self.count]):
            h = self.norm(x, f"attn_norm{i}")
            q, k, v = (self.linear(h, f"{part}_proj{i}").view(1, -1, 1, spec.head_dim) for part in "qkv")
            q, k = (rotary(part, inputs[f"cos_{kind}"], inputs[f"sin_{kind}"]) for part in (q, k))
            keys, values = torch.cat([inputs[f"k_cache_{i}"], k], 2), torch.cat([inputs[f"v_cache_{i}"], v], 2)
            scores = q.view(1, spec.kv_heads, -1, spec.head_dim) @ keys.transpose(2, 3) * spec.head_dim**-0.5
            attended = ((scores + inputs[f"mask_{kind}"]).softmax(-1) @ values).view(1, spec.heads, -1)
            gated = attended * self.linear(h, f"g_proj{i}").sigmoid().view(1, -1, 1)
            x = x + self.linear(gated.view(1, 1, -1), f"o_proj{i}")
            h = self.norm(x, f"mlp_norm{i}")
            product = functional.gelu(self.linear(h, f"gate_proj{i}")) * self.linear(h, f"up_proj{i}")
            x = x + self.linear(product, f"down_proj{i}")
            entries += [k, v]
        return x, *entries

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, getattr(self, name))

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.spec.eps) * getattr(self, name)


def rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    dims = cos.shape[-1]
    swapped = torch.cat([-x[..., dims // 2 : dims], x[..., : dims // 2]], -1)
    return torch.cat([x[..., :dims] * cos + swapped * sin, x[..., dims:]], -1)


if __name__ == "__main__":
    model, layers, exporter, out = sys.argv[1:]
    source = open_checkpoint(model)
    step = Signature(Geometry(source.spec, 1024), range(int(layers)))
    example = tuple(torch.zeros(port.shape) for port in step.inputs.values())
    torch.onnx.export(DecodeStep(source, step).eval(), example, out, dynamo=exporter == "dynamo")
