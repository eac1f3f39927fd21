from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show, size

if TYPE_CHECKING:
    from sparkport.runtime.npu.estimate import Cost, Estimate


@command("estimate")
def estimate(
    bundle: Annotated[Path | None, Argument(help="A bundle's folder; or pass --config.")] = None,
    layers: o.AnyLayers = None, lm_head: o.LmHead = None, context: o.AnyContext = None,
    cache_layout: o.AnyLayout = None, gelu: o.AnyGelu = None, chunk: o.Chunk = None, draft: o.Draft = None,
    recipe: o.AnyRecipe = None, kv_bits: o.KvBits = None, without: o.Without = None, with_: o.With = None,
    model: o.Model = None, config: o.Config = None, weights: o.Weights = None, revision: o.Revision = None,
    adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Estimate NPU cycles and memory traffic, with no device. A config.json is enough."""
    result = api.estimate(
        bundle, layers=layers, lm_head=lm_head, context=context, cache_layout=cache_layout, gelu=gelu, chunk=chunk,
        draft=draft, recipe=recipe, kv_bits=kv_bits, without=without, with_=with_,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    show(result, _lines(result), json)


def _lines(result: "Estimate") -> Iterator[str]:
    def row(name: str, cost: "Cost") -> str:
        counts = cost.read_bytes, cost.floor_bytes, cost.spill_bytes, cost.host_bytes
        return f"{name:<34}{cost.cycles:>13,}{''.join(f'{size(count):>12}' for count in counts)}"

    settings = result.settings
    yield (
        f"{result.model} {settings.recipe}{' (random weights)' * result.random_weights}, "
        f"context {settings.context} tokens, {settings.cache_layout.replace('auto', 'ring')} layout, "
        f"{settings.gelu} GELU: estimated by QNN {result.qnn_version} for HTP 73, not measured on a device"
    )
    yield f"{'for one run of':<34}{'NPU cycles':>13}{'bytes read':>12}{'min. read':>12}{'spilled':>12}{'host I/O':>12}"
    yield from (row(cost.graph, cost) for cost in result.graphs)
    totals = {"a decoded token": result.decode, "a speculative pass": result.draft, "a prefill chunk": result.prefill}
    yield from (row(name, cost) for name, cost in totals.items() if cost)
    yield "Spilled bytes did not fit in the NPU's on-chip memory. Host I/O is what the host copies in and out."
    yield (
        f"Decode: {result.decode_cycles_per_token / 1e6:.2f} million cycles a token, reading "
        f"{result.decode_read_over_floor:.3f} times the minimum, which is the weights and the KV cache once"
    )
    if result.prefill_cycles_per_token:
        head = f", and {result.head_cycles / 1e6:.2f} million a prompt for the head" * bool(result.head_cycles)
        yield f"Prefill: {result.prefill_cycles_per_token / 1e6:.3f} million cycles a token{head}"
    for shorter in result.contexts[:-1]:
        decode, prefill = shorter.decode_cycles_per_token / 1e6, (shorter.prefill_cycles_per_token or 0) / 1e6
        yield f"Up to {shorter.context:,} tokens: decode {decode:.2f}, prefill {prefill:.3f} million cycles a token"
    if result.experts_read:
        yield f"All {result.experts_read} experts of a layer are read for every token, and not only the chosen ones."
