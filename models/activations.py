"""Write the real inputs of a layer's matrix products as .f32bin files."""

import struct
import tempfile
from pathlib import Path

import numpy as np

from sparkport.models.architectures.places import EMBEDDING
from sparkport.models.aux_inputs import AuxInputs
from sparkport.models.checkpoint import Checkpoint
from sparkport.models.reference import Reference
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.files import check_writable
from sparkport.runtime.progress import track

DEFAULT_LAYER = 16
DEFAULT_PROMPT = (
    "The harbour froze in the winter of 1947, and for 63 days the island's 2,400 people lived on what the ferry "
    "had left. The schoolteacher kept a ledger of flour, coal and lamp oil. Why did nobody go hungry? She had "
    "rounded every ration down, and the small errors added up to a week of food."
)
MAX_PROMPT_TOKENS = 1 << 15

_FILES = {
    "q_proj": "attn_input",
    "o_proj": "attn_output_input",
    "gate_proj": "ffn_input",
    "down_proj": "ffn_down_input",
}


def write_activations(
    checkpoint: Checkpoint, out_dir: Path, prompt: str | None = None, layer: str | None = None
) -> list[Path]:
    """Write four files for each layer of `layer`: `N`, `A:B` or `all`. They appear together or not at all.

    A layer with experts alone has three, since no one down_proj sees every token.
    """
    count = checkpoint.spec.layers
    layer = str(DEFAULT_LAYER if count > DEFAULT_LAYER else count // 2) if layer is None else layer.strip()
    layers = checkpoint.spec.parse_layers(f"{layer}:{int(layer) + 1}" if layer.isdecimal() else layer, "--layer")
    ids = _tokens(checkpoint, DEFAULT_PROMPT if prompt is None else prompt)
    checkpoint.require([EMBEDDING, *(name for i in range(layers.stop) for name in checkpoint.spec.layer_shapes(i))])
    reference = Reference(checkpoint)
    out_dir = Path(out_dir).expanduser()
    paths = {
        (i, module): out_dir / f"act_blk{i}_{name}.f32bin"
        for i in layers
        for module, name in _FILES.items()
        if module != "down_proj" or checkpoint.spec.sizes(i).mlp
    }
    for path in paths.values():
        check_writable(path)
    try:
        nearest = next(folder for folder in (out_dir, *out_dir.absolute().parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".activations-", dir=nearest) as staging:
            aux = AuxInputs(ids)
            (hidden,) = reference.hidden([ids], layers.start, [aux])
            for index in track(layers, "Activations"):
                inputs = reference.matmul_inputs(index, hidden, aux)
                hidden = inputs["hidden"]
                for module in _FILES.keys() & inputs.keys():
                    _write(Path(staging, paths[index, module].name), inputs[module])
            out_dir.mkdir(parents=True, exist_ok=True)
            return [Path(staging, path.name).replace(path) for path in paths.values()]
    except OSError as error:
        raise SparkportError(f"Cannot write to {out_dir}: {error.strerror}. Pass another output folder.") from None


def _write(path: Path, values: np.ndarray) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<qq", *values.shape))
        file.write(np.ascontiguousarray(values, "<f4").data)


def _tokens(checkpoint: Checkpoint, prompt: str) -> list[int]:
    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        raise SparkportError(f"{checkpoint.name} has no tokenizer to read the prompt. Add its tokenizer.json.")
    ids = tokenizer.encode(prompt, special=True)
    if not prompt or not ids:
        raise SparkportError("The prompt has no tokens. Pass some text, or leave out --prompt.")
    if len(ids) > MAX_PROMPT_TOKENS:
        raise SparkportError(
            f"The prompt has {len(ids):,} tokens, over the limit of {MAX_PROMPT_TOKENS:,}. Shorten it."
        )
    return ids
