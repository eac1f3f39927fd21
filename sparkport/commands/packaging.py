from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show, size

if TYPE_CHECKING:
    from sparkport.api.packaging import Packaged


@command("package", "Make")
def package(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="A new folder, or an earlier package.")],
    format: Annotated[Literal["genai", "bundle"], Option(help="For onnxruntime-genai, or for sparkport.")] = "genai",
    cpu: Annotated[bool, Option("--cpu", help="For any PC, to develop against, in place of a chip.")] = False,
    context: Annotated[int | None, Option(min=1, help="One of the bundle's contexts; by default the longest.")] = None,
    embedding_bits: Annotated[Literal[8] | None, Option(help="Round the embedding table, and measure the KL.")] = None,
    share_weights: Annotated[bool, Option(help="Unshared, they are there twice, but the emulator loads them.")] = True,
    soc: o.Soc = None, json: o.Json = False,
) -> None:  # fmt: skip
    """Write the folder that an app ships, for the chip of --soc or of the bundle."""
    result = api.package(
        bundle, out=out, format=format, cpu=cpu, context=context, embedding_bits=embedding_bits,
        share_weights=share_weights, soc=soc,
    )  # fmt: skip
    show(result, _lines(result), json)


def _lines(made: "Packaged") -> Iterator[str]:
    yield f"Wrote {made.package} ({size(sum(file.bytes for file in made.files.values()))})"
    runtime = "onnxruntime-genai" if made.kind == "genai" else "sparkport"
    yield f"{made.source.name} {made.settings.recipe}, context {made.context}, for {runtime} on {made.soc or 'the CPU'}"
    if made.embedding_kl is not None:
        yield f"The 8-bit embedding table is at KL {made.embedding_kl:.5f} from the bundle, on cpu"
    yield f"Licence: {', '.join(filter(None, (made.licence.name, *made.licence.files))) or 'none was found'}"
    yield f"The bundle's gate: {made.bundle_verdict.summary if made.bundle_verdict else 'not run.'}"
    if made.kind == "genai":
        yield f"Check the package with `sparkport gate {made.package}`"
