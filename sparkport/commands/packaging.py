from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import quote, show, size
from sparkport.runtime.errors import SparkportError

if TYPE_CHECKING:
    from sparkport.api.packaging import Packaged


@command("package")
def package(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="A new folder, or an earlier package to replace.")],
    format: Annotated[
        Literal["genai", "bundle"], Option(help="What will run it: onnxruntime-genai, or sparkport.")
    ] = "genai",
    cpu: Annotated[
        bool, Option("--cpu", help="Package for any PC's CPU in place of a chip, to develop against.")
    ] = False,
    context: Annotated[int | None, Option(min=1, help="The longest of the bundle's contexts to include.")] = None,
    embedding_bits: Annotated[
        Literal[8] | None, Option(help="Round the embedding table to this many bits, and measure the KL.")
    ] = None,
    share_weights: Annotated[
        bool, Option(help="Let the graphs share one copy of the weights. The emulator loads only unshared ones.")
    ] = True,
    system: Annotated[
        str | None, Option(help="A system message whose KV cache is stored, so that chats need not run it.")
    ] = None,
    tools: Annotated[Path | None, Option(help="A JSON file of tools to store with the system message.")] = None,
    soc: Annotated[list[str] | None, Option(metavar="CHIP", help=f"The chip: {o.CHIP_NAMES}.")] = None,
    json: o.Json = False,
) -> None:  # fmt: skip
    """Turn a bundle into the folder that an app ships, for one chip."""
    if len(set(soc or ())) > 1:
        raise SparkportError("A package is for one chip. Run `package` once for each --soc, each with its own --out.")
    result = api.package(
        bundle, out=out, format=format, cpu=cpu, context=context, embedding_bits=embedding_bits,
        share_weights=share_weights, system=system, tools=tools, soc=soc[0] if soc else None,
    )  # fmt: skip
    show(result, _lines(result), json)


def _lines(made: "Packaged") -> Iterator[str]:
    yield f"Wrote {made.package} ({size(sum(file.bytes for file in made.files.values()))})"
    runtime = "onnxruntime-genai" if made.kind == "genai" else "sparkport"
    target = f"for {runtime} on {made.soc or 'the CPU'}"
    yield f"{made.source.name} {made.settings.recipe}, context {made.context} tokens, {target}"
    if made.client_contexts:
        stored = f"; {made.opening_tokens} tokens of system prompt are stored" * bool(made.opening_tokens)
        yield (
            f"Clients in Python, Kotlin and C#, for contexts of {', '.join(map(str, made.client_contexts))} "
            f"tokens{stored}"
        )
    if made.embedding_kl is not None:
        yield f"Rounding the embedding table to 8 bits costs KL {made.embedding_kl:.5f} against the bundle, on cpu"
    yield f"Licence: {', '.join(filter(None, (made.licence.name, *made.licence.files))) or 'none was found'}"
    yield f"The bundle's gate: {made.bundle_verdict.summary if made.bundle_verdict else 'not run.'}"
    if made.kind == "genai":
        yield f"Next, check the package: sparkport gate {quote(made.package)}"
