from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sparkport.commands import options as o
from sparkport.commands.app import call, command
from sparkport.commands.output import show


@command("capture", "Make", "layers context cache_layout text source")
def capture(
    samples: Annotated[int, Option(min=1, max=1 << 16, help="Three positions are taken of each passage.")] = 15,
    out: Annotated[Path | None, Option(help="The npz file; by default under out/.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Capture a slice's real inputs and its fp32 output, as an npz file."""
    result = call("capture", locals())
    lines = [
        f"Wrote {result.file}: {samples} samples ({result.text}) at positions {', '.join(map(str, result.positions))}"
    ]
    lines += [
        f"  {key:<12} {list(a.shape)!s:<24} largest magnitude {a.max_abs:.4g}" for key, a in result.arrays.items()
    ]
    show(result, lines, json)


@command("activations", "Run", "revision adapter trust_remote_code")
def activations(
    model: Annotated[str, Argument(help="A Hugging Face id, a folder or a .gguf file.")],
    output_dir: Annotated[Path, Argument(help="Where the files go.")],
    prompt: Annotated[str | None, Option(help="The text to run.")] = None,
    layer: Annotated[str | None, Option(help="N, A:B or all. By default 16, or a shorter model's middle.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Write the real inputs of a layer's matrix products as .f32bin files."""
    result = call("activations", locals())
    show(result, [f"Wrote {file}" for file in result.files], json)
