from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context

from sparkport.commands import options as o
from sparkport.commands.app import call, command
from sparkport.commands.output import show, size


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

    def row(name: str, cost: Any) -> str:
        sizes = "".join(f"{size(count):>12}" for count in (cost.read_bytes, cost.floor_bytes, cost.spill_bytes))
        return f"{name:<30}{cost.cycles:>13,}{sizes}"

    totals = {"a decoded token": result.decode, "a speculative pass": result.draft, "a prefill chunk": result.prefill}
    lines = [
        f"{result.model} {result.settings.recipe}{' (random weights)' * result.random_weights}, context "
        f"{result.settings.context}: estimated by QNN {result.qnn_version} for HTP 73, not measured on a device",
        f"{'':<30}{'cycles':>13}{'read':>12}{'floor':>12}{'spilled':>12}",
        *(row(cost.graph, cost) for cost in result.graphs),
        *(row(name, cost) for name, cost in totals.items() if cost),
        f"Decode: {result.decode_cycles_per_token / 1e6:.2f} million cycles a token, "
        f"reading {result.decode_read_over_floor:.3f} times the floor",
    ]
    if result.prefill_cycles_per_token:
        lines.append(f"Prefill: {result.prefill_cycles_per_token / 1e6:.3f} million cycles a token")
    show(result, lines, json)
