from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show, size
from sparkport.runtime.errors import SparkportError

if TYPE_CHECKING:
    from sparkport.api.packaging import Packaged


@command("package", "Make")
def package(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="A new folder, or an earlier package.")],
    format: Annotated[Literal["genai", "bundle"], Option(help="For onnxruntime-genai, or for sparkport.")] = "genai",
    cpu: Annotated[bool, Option("--cpu", help="For any PC, to develop against, in place of a chip.")] = False,
    context: Annotated[int | None, Option(min=1, help="The longest of the bundle's contexts to carry.")] = None,
    embedding_bits: Annotated[Literal[8] | None, Option(help="Round the embedding table, and measure the KL.")] = None,
    share_weights: Annotated[bool, Option(help="Unshared, they are there twice, but the emulator loads them.")] = True,
    system: Annotated[str | None, Option(help="A system message to store the cache of.")] = None,
    tools: Annotated[Path | None, Option(help="A JSON list of the tools that those chats offer.")] = None,
    soc: Annotated[list[str] | None, Option(metavar="CHIP", help=f"The chip: {o.CHIP_NAMES}.")] = None,
    json: o.Json = False,
) -> None:  # fmt: skip
    """Write the folder that an app ships, for the chip of --soc or of the bundle."""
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
    yield f"{made.source.name} {made.settings.recipe}, context {made.context}, for {runtime} on {made.soc or 'the CPU'}"
    if made.client_contexts:
        stored = f"; {made.opening_tokens} tokens of system prompt are stored" * bool(made.opening_tokens)
        yield f"Clients in Python, Kotlin and C#, for contexts of {', '.join(map(str, made.client_contexts))}{stored}"
    if made.embedding_kl is not None:
        yield f"The 8-bit embedding table is at KL {made.embedding_kl:.5f} from the bundle, on cpu"
    yield f"Licence: {', '.join(filter(None, (made.licence.name, *made.licence.files))) or 'none was found'}"
    yield f"The bundle's gate: {made.bundle_verdict.summary if made.bundle_verdict else 'not run.'}"
    if made.kind == "genai":
        yield f"Check the package with `sparkport gate {made.package}`"
