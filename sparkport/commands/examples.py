from pathlib import Path
from typing import Annotated

from typer import Option

from sparkport import options as o


def examples(
    bundle: o.BundleFolder,
    out: Annotated[Path, Option(help="A new folder for the files.", callback=o.home)] = Path("examples"),
    prompt: Annotated[str, Option(help="The question to ask.")] = "Hello",
    backend: o.Backend = "cpu",
    json: o.Json = False,
) -> None:
    """Write every graph's inputs and outputs for a prompt, to check a port of the host against."""
    from runtime.bundle import Bundle
    from runtime.examples import write_examples
    from sparkport.backend import backend_for
    from sparkport.output import show

    opened = Bundle(bundle)
    opened.require_whole()
    vocabulary = opened.vocabulary
    tokens = vocabulary.encode_chat([{"role": "user", "content": prompt}]) if vocabulary else [3, 4, 5]
    with backend_for(opened, backend) as running:
        index = write_examples(opened, running, tokens, out)
    show(index, [f"Wrote {len(index['calls'])} graph calls ({index['where']}); see {out / 'examples.json'}"], json)
