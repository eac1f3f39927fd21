"""Round one `down_proj` to 4 bits after more and more calibration text, and measure its error on other text.

This is a cheap way to try a constant of GPTQ on a large model. Only the layers up to `--layer` run.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from benchmarks.measure import SMOL
from sparkport.calibration.data.corpus import BUILT_IN, read_corpus
from sparkport.calibration.methods.first_token import RowWeights
from sparkport.calibration.methods.hessian import Hessian
from sparkport.calibration.methods.rotate import read_through, rotation
from sparkport.calibration.qdq.rounding import round_in_order, round_matrix
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.encoding import Array
from sparkport.validate.metrics import snr_db

WINDOW, HELD_OUT = 256, 2048


class Layer:
    def __init__(self, model: str, layer: int) -> None:
        self._tokenizer = open_checkpoint(model).tokenizer()
        self._model = AutoModel.from_pretrained(model, num_hidden_layers=layer + 1, dtype="bfloat16")
        matrix, self._mixing, self._seen = self._model.layers[layer].mlp.down_proj, rotation(256), list[Array]()
        matrix.register_forward_pre_hook(lambda _, inputs: self._seen.append(inputs[0][0].float().numpy()))
        self.weight = read_through(self._mixing, matrix.weight.detach().float().numpy().T)

    def inputs(self, text: Sequence[Path], count: int) -> Iterator[Array]:
        """Yield the matrix's inputs for windows from all over the text."""
        tokens = read_corpus(text, self._tokenizer).tokens
        for start in np.random.default_rng(0).permutation(len(tokens) // WINDOW)[: count // WINDOW] * WINDOW:
            with torch.no_grad():
                self._model(torch.tensor([tokens[start : start + WINDOW]]))
            yield self._mixing.to_graph(self._seen.pop())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--layer", type=int, default=3)
    parser.add_argument("--held-out", required=True, type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[12288, 24576, 49152])
    options = parser.parse_args()
    layer = Layer(options.model, options.layer)
    windows = list(layer.inputs([BUILT_IN], max(options.tokens)))

    def show(name: str, factor: Array | None, order: Array | None = None) -> None:
        rounding = partial(round_matrix, bits=4, factor=factor)
        rounded = rounding(layer.weight) if order is None else round_in_order(layer.weight, rounding, order)
        seen, unseen = (snr_db(rows @ layer.weight, rows @ rounded.values()) for rows in (fitted, held_out))
        print(f"{name}: {seen:.2f} dB on the calibration text, {unseen:.2f} dB on the held-out text", flush=True)

    fitted = np.concatenate([rows[1:] for rows in windows[: HELD_OUT // WINDOW]])
    held_out = np.concatenate([rows[1:] for rows in layer.inputs([options.held_out], HELD_OUT)])
    show("plain rounding", None)
    for tokens in options.tokens:
        hessian, weigh = Hessian(), RowWeights()
        for rows in windows[: tokens // WINDOW]:
            hessian.add(rows * weigh(rows))
        show(f"{tokens} tokens", hessian.factor, hessian.order)


if __name__ == "__main__":
    main()
