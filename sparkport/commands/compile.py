from typing import Annotated

from typer import Option

from sparkport import options as o


def compile_binaries(
    bundle: o.BundleFolder,
    soc: Annotated[str, Option(help="A chip's name, part number or id, such as 8elite.")],
    json: o.Json = False,
) -> None:
    """Add context binaries for a chip to a bundle."""
    from runtime.bundle import Bundle
    from runtime.chips import find_chip
    from runtime.compiler import compile_bundle
    from sparkport.output import show_bundle

    compiled = compile_bundle(Bundle(bundle), find_chip(soc))
    show_bundle(compiled, json, binaries=compiled.manifest.binaries)
