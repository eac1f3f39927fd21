"""The flags that several commands share. A name that starts with Any is for a command whose default is None."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from sparkport.calibration.recipe import METHODS
from sparkport.runtime.bundle import manifest, signature
from sparkport.runtime.bundle.spec import MAX_CONTEXT
from sparkport.runtime.npu.chips import CHIPS

if TYPE_CHECKING:
    from sparkport.api.arguments import SourceFlags

CHIP_NAMES = f"{', '.join(chip.key for chip in CHIPS)}, or a part number"
BundleFolder = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's folder.")]
BundleOrPackage = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's or a package's folder.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Text = Annotated[list[Path] | None, Option(help="A text, a .jsonl of chats, or a folder. By default built-in texts.")]
Backend = Annotated[
    str, Option(metavar="NAME", help="Where to run: cpu, qnn, ssh://host, adb://serial or aihub://device.")
]
Soc = Annotated[str | None, Option(metavar="CHIP", help=f"The chip: {CHIP_NAMES}.")]
Out = Annotated[Path | None, Option(help="The bundle's folder; by default under out/.")]
Reference = Annotated[Path | None, Option(help="A file from --save-reference, in place of the source model.")]
SaveReference = Annotated[Path | None, Option(help="Also save the fp32 model's results to this file.")]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Read special tokens in users' and tools' messages as control tokens.")
]
Windows = Annotated[int | None, Option(min=1, help="The windows of text to score; by default 8.")]
WindowTokens = Annotated[
    int | None, Option(min=3, help="The tokens of each window; by default 256, or the context if shorter.")
]

_source = partial(Option, rich_help_panel="Source model")
_MODEL = "A Hugging Face id, a folder or a .gguf file. By default a bundle's own source, else XHToken/Spark-X2.5-1.7B."
Model = Annotated[str | None, _source(metavar="MODEL", help=_MODEL)]
Config = Annotated[Path | None, _source(help="A config.json. Without --weights, the weights are random.")]
Weights = Annotated[Path | None, _source(help="The folder of weights for --config.")]
Revision = Annotated[str | None, _source(help="A branch, tag or commit of a Hugging Face repository.")]
Adapter = Annotated[str | None, _source(help="A PEFT LoRA, merged as the weights are read.")]
Trust = Annotated[bool, _source("--trust-remote-code", help="Run the checkpoint's own code as the reference.")]

_graphs = partial(Option, rich_help_panel="Graphs")
Layers = Annotated[
    str, _graphs(metavar="LAYERS", help="The layers to take: all, A:B, or the first sliding or full one.")
]
AnyLayers = Annotated[
    str | None,
    _graphs(metavar="LAYERS", help="The layers to take: all (the default), A:B, or the first sliding or full one."),
]
LmHead = Annotated[
    bool | None, _graphs(help="Include the head, which gives logits. By default it goes with the last layer.")
]
Context = Annotated[int, _graphs(min=1, max=MAX_CONTEXT, help="The most tokens that the KV cache holds.")]
AnyContext = Annotated[
    int | None, _graphs(min=1, max=MAX_CONTEXT, help="The most tokens that the KV cache holds; by default 1024.")
]
CacheLayout = Annotated[
    signature.CacheLayout,
    _graphs(help="How sliding windows are stored: in a ring buffer (ring, auto), or shifted by the graph (roll)."),
]
AnyLayout = Annotated[
    signature.CacheLayout | None, _graphs(help="The layout of sliding windows, as for build; by default auto.")
]
Gelu = Annotated[manifest.Gelu, _graphs(help="The form of GELU.")]
AnyGelu = Annotated[manifest.Gelu | None, _graphs(help="The form of GELU; by default exact.")]
_CHUNK = "The prompt tokens that one prefill pass takes; by default 256."
Chunk = Annotated[int | None, _graphs("--chunk", "--prefill-chunk", min=2, max=4096, help=_CHUNK)]
Draft = Annotated[
    int | None, _graphs(min=0, max=64, help="The tokens of a speculative pass: by default 32, and 0 for none.")
]
Simplify = Annotated[bool, _graphs("--simplify", help="Run onnxsim on float graphs.")]

_round = partial(Option, rich_help_panel="Quantisation")
Recipe = Annotated[str, _round(metavar="RECIPE", help="w8a16, w4a16, w4a16-fast, fp16, fp32, or a TOML file.")]
AnyRecipe = Annotated[str | None, _round(metavar="RECIPE", help="A recipe, as for build; by default w8a16.")]
KvBits = Annotated[
    Literal[16, 8] | None, _round(help="The bits of the KV cache; by default 16, but 8 for w4a16 and on older chips.")
]
Quick = Annotated[bool, _round("--quick", help="Round to nearest and calibrate on little text, for a fast trial.")]
Without = Annotated[list[str] | None, _round(metavar="METHOD", help=f"Switch a method off: {', '.join(METHODS)}.")]
With = Annotated[list[str] | None, _round("--with", metavar="METHOD", help="Switch a method on.")]
Tokens = Annotated[
    int | None,
    _round(min=16, help="The tokens to calibrate on; by default 8192, and at 4 bits 12288 or up to 49152 of --text."),
]
MaxKl = Annotated[float | None, _round(min=0, help="Raise sensitive weights to 8 bits until held-out KL is this low.")]


def source(
    model: Model, config: Config, weights: Weights, revision: Revision, adapter: Adapter, trust: Trust
) -> "SourceFlags":
    named: SourceFlags = {"model": model, "config": config, "weights": weights, "revision": revision}
    return {**named, "adapter": adapter, "trust_remote_code": trust}
