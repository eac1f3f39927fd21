"""The flags that several commands share, each with its type, its option and its default."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sparkport.calibration.recipe import METHODS
from sparkport.runtime.bundle.spec import MAX_CONTEXT
from sparkport.runtime.npu.chips import CHIPS

BundleFolder = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's folder.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
CHIP_NAMES = f"{', '.join(chip.key for chip in CHIPS)}, or a part number"


def _flag(kind: Any, help: str, *names: str, default: Any = None, **more: Any) -> tuple[Any, Any, Any]:
    if kind is bool:
        return kind, Option(*names, help=help, **more), False
    return kind | None if default is None else kind, Option(*names, help=help, **more), default


_source = partial(_flag, rich_help_panel="Source model")
_graphs = partial(_flag, rich_help_panel="Graphs")
_rounding = partial(_flag, rich_help_panel="Quantisation")

SOURCE = {
    "model": _source(
        str,
        "A Hugging Face id, a folder or a .gguf file. By default a bundle's own source, else XHToken/Spark-X2.5-1.7B.",
        metavar="MODEL",
    ),
    "config": _source(Path, "A config.json. Without --weights, the weights are random."),
    "weights": _source(Path, "The folder of weights for --config."),
    "revision": _source(str, "A branch, tag or commit of a Hugging Face repository."),
    "adapter": _source(str, "A PEFT LoRA, merged as the weights are read."),
    "trust_remote_code": _source(bool, "Run the checkpoint's own code as the reference.", "--trust-remote-code"),
}
SHARED = SOURCE | {
    "layers": _graphs(str, "all, A:B, sliding or full.", default="all", metavar="LAYERS"),
    "lm_head": _graphs(
        bool | None, "By default there is a head if the slice ends the model.", "--lm-head/--no-lm-head"
    ),
    "context": _graphs(int, "The past tokens that a full layer can hold.", default=1024, min=1, max=MAX_CONTEXT),
    "cache_layout": _graphs(Literal["auto", "ring", "roll"], "Who drops a window's oldest entry.", default="auto"),
    "gelu": _graphs(Literal["exact", "tanh", "sigmoid"], "The form of GELU.", default="exact"),
    "chunk": _graphs(
        int, "The tokens of a prefill graph; by default 256.", "--chunk", "--prefill-chunk", min=2, max=4096
    ),
    "draft": _graphs(int, "The tokens of a speculative pass; by default 32, and 0 for none.", min=0, max=64),
    "simplify": _graphs(bool, "Run onnxsim on float graphs.", "--simplify"),
    "recipe": _rounding(
        str, "w8a16, w4a16, w4a16-fast, fp16, fp32, or a TOML file.", default="w8a16", metavar="RECIPE"
    ),
    "kv_bits": _rounding(Literal[16, 8], "By default 16, but 8 for w4a16 and on older chips."),
    "quick": _rounding(bool, "Plain rounding on little text, for trying things out.", "--quick"),
    "without": _rounding(list[str], f"Switch a method off: {', '.join(METHODS)}.", metavar="METHOD"),
    "with_": _rounding(list[str], "Switch a method on.", "--with", metavar="METHOD"),
    "calibration_tokens": _rounding(int, "By default 8192; at 4 bits 12288, or up to 49152 of --text.", min=16),
    "max_kl": _rounding(float, "Raise sensitive weights to 8 bits until held-out KL is this low.", min=0),
    "text": _flag(list[Path], "A text, a .jsonl of chats, or a folder. By default built-in texts."),
    "backend": _flag(str, "cpu, qnn, ssh://host, adb://serial or aihub://device.", default="cpu", metavar="NAME"),
    "soc": _flag(str, f"The chip: {CHIP_NAMES}.", metavar="CHIP"),
    "out": _flag(Path, "The bundle's folder; by default under out/."),
    "reference": _flag(Path, "A saved reference, in place of the model."),
    "save_reference": _flag(Path, "Also save the reference's results to this file."),
}
