"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from runtime.spec import MAX_CONTEXT


def home(path: Path | None) -> Path | None:
    """A shell leaves `~` alone after `=`, in quotes, and on Windows."""
    return path and path.expanduser()


def _source(name: str, help: str) -> object:
    return Option(name, help=help, rich_help_panel="Source model", show_default=False)


BundleFolder = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's folder.", callback=home)]
Model = Annotated[str | None, _source("--model", "A Hugging Face id, a folder or a .gguf file.")]
Config = Annotated[Path | None, _source("--config", "A config.json. Without --weights, the weights are random.")]
WeightsFolder = Annotated[Path | None, _source("--weights", "The folder of weights for --config.")]
TrustRemoteCode = Annotated[bool, _source("--trust-remote-code", "Run the checkpoint's own code as the reference.")]

Layers = Annotated[str, Option(help="all, A:B, sliding or full.")]
LmHead = Annotated[
    bool | None, Option("--lm-head/--no-lm-head", help="By default there is a head if the slice ends the model.")
]
Context = Annotated[int, Option(min=1, max=MAX_CONTEXT, help="The past tokens that a full layer can hold.")]
CacheLayout = Annotated[
    Literal["auto", "ring", "roll"], Option(help="Who drops a window's oldest entry: host or graph.")
]
Gelu = Annotated[Literal["exact", "tanh", "sigmoid"], Option(help="The form of GELU.")]
Chunk = Annotated[int, Option("--chunk", "--prefill-chunk", min=2, max=4096, help="The tokens of a prefill graph.")]
Draft = Annotated[int, Option(min=0, max=64, help="The tokens of a speculative pass; 0 for no such graphs.")]
Simplify = Annotated[bool, Option("--simplify", help="Run onnxsim on float graphs.")]

Recipe = Annotated[str, Option(help="w8a16, w4a16, fp16, fp32, or a TOML file.")]
KvBits = Annotated[Literal["16", "8"] | None, Option(help="By default 16, but 8 for w4a16 and on older chips.")]
Quick = Annotated[bool, Option("--quick", help="Plain rounding on little text, for trying things out.")]
Without = Annotated[list[str] | None, Option("--without", metavar="METHOD", help="Switch a method off.")]
With = Annotated[list[str] | None, Option("--with", metavar="METHOD", help="Switch a method on.")]
CalibrationTokens = Annotated[int | None, Option(min=16, help="By default 8192, and 12288 for w4a16.")]
MaxKl = Annotated[float | None, Option(min=0, help="Raise sensitive weights to 8 bits until held-out KL is this low.")]

Text = Annotated[list[Path] | None, Option(help="A text, a .jsonl of chats, or a folder. By default built-in texts.")]
Backend = Annotated[str, Option(help="cpu, qnn, ssh://host, adb://serial or aihub://device.")]
Soc = Annotated[str | None, Option(help="A chip's name, part number or id, such as 8elite.")]
OutFolder = Annotated[Path | None, Option("--out", help="The bundle's folder; by default under out/.", callback=home)]
ReferenceFile = Annotated[
    Path | None, Option("--reference", help="A saved reference, in place of the model.", callback=home)
]
SaveReference = Annotated[Path | None, Option(help="Also save the reference's results to this file.", callback=home)]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
