from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparkport import api
from sparkport.commands import options as o
from sparkport.commands.app import command
from sparkport.commands.output import show


@command("capture")
def capture(
    samples: Annotated[int, Option(min=1, max=1 << 16, help="The samples to take, three from each passage.")] = 15,
    out: Annotated[Path | None, Option(help="The npz file; by default under out/.")] = None,
    layers: o.Layers = "all", context: o.Context = 1024, cache_layout: o.CacheLayout = "auto", text: o.Text = None,
    model: o.Model = None, config: o.Config = None, weights: o.Weights = None, revision: o.Revision = None,
    adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Capture a slice's real inputs and its fp32 output, as an npz file."""
    result = api.capture(
        samples=samples, out=out, layers=layers, context=context, cache_layout=cache_layout, text=text,
        **o.source(model, config, weights, revision, adapter, trust_remote_code),
    )  # fmt: skip
    lines = [
        f"Wrote {result.file}: {samples} samples ({result.text}) at positions {', '.join(map(str, result.positions))}"
    ]
    lines += [
        f"  {key:<12} {list(a.shape)!s:<24} largest magnitude {a.max_abs:.4g}" for key, a in result.arrays.items()
    ]
    show(result, lines, json)


@command("activations")
def activations(
    model: Annotated[str, Argument(help="A Hugging Face id, a folder or a .gguf file.")],
    output_dir: Annotated[Path, Argument(help="Where the files go.")],
    prompt: Annotated[str | None, Option(help="The text to run.")] = None,
    layer: Annotated[
        str | None, Option(help="The layers to record: N, A:B or all. By default 16, or a shorter model's middle.")
    ] = None,
    revision: o.Revision = None, adapter: o.Adapter = None, trust_remote_code: o.Trust = False, json: o.Json = False,
) -> None:  # fmt: skip
    """Write the real inputs of a layer's matrix products as .f32bin files."""
    result = api.activations(
        model, output_dir, prompt=prompt, layer=layer, revision=revision, adapter=adapter,
        trust_remote_code=trust_remote_code,
    )  # fmt: skip
    show(result, [f"Wrote {file}" for file in result.files], json)
