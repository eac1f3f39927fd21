from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparkport import options as o


def activations(
    model: Annotated[str, Argument(help="A Hugging Face id, a folder or a .gguf file.")],
    output_dir: Annotated[Path, Argument(help="Where the files go.", callback=o.home)],
    prompt: Annotated[str | None, Option(help="The text to run.")] = None,
    layer: Annotated[str | None, Option(help="N, A:B or all. By default 16, or a shorter model's middle.")] = None,
    trust_remote_code: o.TrustRemoteCode = False,
    json: o.Json = False,
) -> None:
    """Write the real inputs of a layer's matrix products as .f32bin files."""
    from models.activations import write_activations
    from models.source import open_checkpoint
    from sparkport.output import show

    files = write_activations(open_checkpoint(model), output_dir, prompt, layer, trust_remote_code)
    show({"files": files}, [f"Wrote {file}" for file in files], json)
