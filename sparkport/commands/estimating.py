from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from sparkport.commands import options as o
from sparkport.commands.app import call, command
from sparkport.commands.output import show, size

if TYPE_CHECKING:
    from sparkport.runtime.npu.estimate import Cost, Estimate


@command(
    "estimate", "Check", "layers lm_head context cache_layout gelu chunk draft recipe kv_bits without with_ source"
)
def estimate(
    line: Context,
    bundle: Annotated[Path | None, Argument(help="A bundle's folder; or pass --config.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Estimate NPU cycles and memory traffic without a device; from a config alone, without weights either."""
    given = {name: flags[name] for name in flags if getattr(line.get_parameter_source(name), "name", "") != "DEFAULT"}
    result = call("estimate", {"bundle": bundle, **given})
    show(result, _lines(result), json)


def _lines(result: "Estimate") -> Iterator[str]:
    def row(name: str, cost: "Cost") -> str:
        counts = cost.read_bytes, cost.floor_bytes, cost.spill_bytes, cost.host_bytes
        return f"{name:<34}{cost.cycles:>13,}{''.join(f'{size(count):>12}' for count in counts)}"

    settings = result.settings
    yield (
        f"{result.model} {settings.recipe}{' (random weights)' * result.random_weights}, context {settings.context}, "
        f"{settings.cache_layout.replace('auto', 'ring')} layout, {settings.gelu} GELU: "
        f"estimated by QNN {result.qnn_version} for HTP 73, not measured on a device"
    )
    yield f"{'':<34}{'cycles':>13}{'read':>12}{'floor':>12}{'spilled':>12}{'host':>12}"
    yield from (row(cost.graph, cost) for cost in result.graphs)
    totals = {"a decoded token": result.decode, "a speculative pass": result.draft, "a prefill chunk": result.prefill}
    yield from (row(name, cost) for name, cost in totals.items() if cost)
    yield (
        f"Decode: {result.decode_cycles_per_token / 1e6:.2f} million cycles a token, "
        f"reading {result.decode_read_over_floor:.3f} times the floor"
    )
    if result.prefill_cycles_per_token:
        head = f", and {result.head_cycles / 1e6:.2f} million a prompt for the head" * bool(result.head_cycles)
        yield f"Prefill: {result.prefill_cycles_per_token / 1e6:.3f} million cycles a token{head}"
    for shorter in result.contexts[:-1]:
        decode, prefill = shorter.decode_cycles_per_token / 1e6, (shorter.prefill_cycles_per_token or 0) / 1e6
        yield f"Up to {shorter.context:,} tokens: decode {decode:.2f}, prefill {prefill:.3f}"
    if result.experts_read:
        yield f"All {result.experts_read} experts of a layer are read for every token, and not only the chosen ones."
