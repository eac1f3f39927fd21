from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show, size

_OPS_SHOWN = 5
_PLACES = {"cpu": "the CPU, not an NPU", "emulated": "emulated: not a device's speed", "hardware": "hardware"}


@command("bench")
def bench(
    bundle: o.BundleOrPackage,
    runs: Annotated[int, Option(min=1, max=10_000, help="Timed runs of each graph, after one to warm up.")] = 20,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="The length of the timed prompt; by default one prefill chunk, at most 128.")
    ] = None,
    ops: Annotated[bool, Option("--ops", help="Also profile each op.")] = False,
    backend: o.Backend = "cpu", soc: o.Soc = None, json: o.Json = False,
) -> None:  # fmt: skip
    """Time a bundle: loading, the first token, prefill, decode and each slice."""
    result = api.bench(bundle, runs=runs, prompt_tokens=prompt_tokens, ops=ops, backend=backend, soc=soc)
    place = _PLACES[result.where]
    lines = [
        f"{result.model} {result.recipe}{' (random weights)' * result.random_weights} on {result.backend}"
        f"{f', {result.soc}' if result.soc else ''} [{place}]",
    ]
    if result.graphs:
        lines.append(f"{'slice':<16}{'graph':<14}{'tokens':>6}{'load ms':>11}{'median ms':>11}{'p95 ms':>11}")
    for graph in result.graphs:
        times = (
            f"{1000 * seconds:>11.2f}" for seconds in (graph.load_seconds, graph.median_seconds, graph.p95_seconds)
        )
        lines.append(f"{graph.slice:<16}{graph.graph:<14}{graph.tokens:>6}{''.join(times)}")
        lines += [f"    {op.cost:>14,.0f} {op.unit}  {op.name}" for op in graph.ops[:_OPS_SHOWN]]
    lines.append(f"Loading {result.load_seconds:.2f} s [{place}]")
    if result.first_token_seconds is not None:
        lines.append(
            f"First token {1000 * result.first_token_seconds:.1f} ms for a prompt of {result.prompt_tokens} tokens, "
            f"prefill {result.prefill_tokens_per_second:.1f} tokens/s, decode {result.decode_tokens_per_second:.2f} "
            f"tokens/s [{place}]"
        )
    if result.tokens_per_pass is not None:
        lines.append(
            f"Timed in genai, where speculation gave {result.tokens_per_pass:.2f} tokens a pass on held-out text"
        )
    if result.copied_bytes_per_token is not None:
        lines.insert(-2, f"The host copies {size(result.copied_bytes_per_token)} a token to and from the layers")
    if result.rates_from == "graphs":
        lines.append(
            "This back end cannot generate, so the rates add up the graphs' median times and leave out the host's work."
        )
    show(result, lines, json)


@command("doctor")
def doctor(
    backend: Annotated[str | None, Option(help="Check this back end, and not this machine.")] = None,
    soc: o.Soc = None, json: o.Json = False,
) -> None:  # fmt: skip
    """Show what this machine or a back end can do, and how to fix what fails."""
    result = api.doctor(backend=backend, soc=soc)
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items() if version)
    lines = [f"{check.status:<7}{check.name}: {check.detail}" for check in result.checks]
    show(result, [f"{result.platform}: {versions}", *lines], json)
    if not result.ok:
        raise Exit(1)


@command("examples")
def examples(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="A new folder for the files.")] = Path("examples"),
    prompt: Annotated[str, Option(help="The question to ask.")] = "Hello",
    backend: o.Backend = "cpu", json: o.Json = False,
) -> None:  # fmt: skip
    """Write every graph's inputs and outputs for a prompt, to check your own host code against."""
    result = api.examples(bundle, out=out, prompt=prompt, backend=backend)
    show(result, [f"Wrote {len(result.calls)} graph calls ({result.where}); see {out / 'examples.json'}"], json)
