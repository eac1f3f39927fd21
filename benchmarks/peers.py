"""sparkport beside other ways to quantise for QNN, on the same text.

onnxruntime's `get_qnn_qdq_config` quantises our float graph of a whole window, with 16-bit activations. At 8 bits it is
used as it comes. At 4 it is given the form that AI Hub Models ships: a scale a channel, and an 8-bit head. That row is
plainly rounded, without the tuning that AI Hub adds. All are scored on the CPU with their arithmetic as written.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from safetensors.numpy import load_file

from benchmarks.measure import SMOL, python, sparkport
from sparkport.calibration.data.corpus import read_corpus
from sparkport.export.builder import bind
from sparkport.export.graph import slice_graph
from sparkport.export.ops import Form
from sparkport.export.weights import CheckpointWeights, head_names
from sparkport.export.writer import DataFile, save_graph
from sparkport.models.checkpoint import Checkpoint
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends.cpu.session import cpu_session, run_session
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.manifest import Settings
from sparkport.runtime.bundle.signature import Geometry, Signature
from sparkport.runtime.engine.masks import position_table
from sparkport.validate.metrics import score_tokens

WINDOW = 256
MASK = -100.0


def signature_of(checkpoint: Checkpoint) -> Signature:
    return Signature(Geometry(checkpoint.spec, 1), range(checkpoint.spec.layers), head=True, tokens=WINDOW)


def feeds_of(checkpoint: Checkpoint, window: list[int]) -> Tensors:
    signature = signature_of(checkpoint)
    feeds = {name: np.zeros(port.shape, np.float32) for name, port in signature.inputs.items()}
    for port in signature.ports("cos", "sin", "mask"):
        feeds[port.name] = position_table(signature.geometry, port, 0).clip(MASK)
    return feeds | {"x": checkpoint.embed(window)[None]}


def quantise_as_they_do(model: str, text: str, count: int, folder: str, four_bits: bool) -> None:
    checkpoint = open_checkpoint(model)
    weights = CheckpointWeights(checkpoint, Settings(layers=(0, checkpoint.spec.layers), head=True))
    data, graph = DataFile(Path(folder, "float.data")), slice_graph(signature_of(checkpoint), Form())
    for layer in range(checkpoint.spec.layers):
        for name, tensor in weights.layer(layer).items():
            data.add(name, tensor)
    for name in head_names(checkpoint.spec):
        data.add(name, weights.tensor(name))
    bind(graph, data.tensors)
    graph.outputs[1:] = []
    for value in graph.initializers.values():
        value.shape = ir.Shape(value.const_value.shape.numpy())
    save_graph(graph, Path(folder, "float.onnx"))
    tokens = read_corpus([Path(text)], checkpoint.tokenizer()).tokens
    windows = ([checkpoint.first_token, *tokens[i * (WINDOW - 1) :][: WINDOW - 1]] for i in range(count))

    class Reader(CalibrationDataReader):
        def get_next(self) -> Tensors | None:
            window = next(windows, None)
            return window and feeds_of(checkpoint, window)

    source = Path(folder, "float.onnx")
    overrides = {
        matrix.name: [{"quant_type": QuantType.QInt8 if "head" in matrix.name else QuantType.QInt4, "axis": 1}]
        for node in graph
        if four_bits and node.op_type == "MatMul" and (matrix := node.inputs[1]).is_initializer()
    }
    config = get_qnn_qdq_config(
        source, Reader(), activation_type=QuantType.QUInt16, weight_type=QuantType.QUInt8, init_overrides=overrides
    )
    quantize(source, Path(folder, "theirs.onnx"), config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--text", required=True)
    parser.add_argument("--eval-text", required=True)
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--recipe", default="w8a16", choices=["w8a16", "w4a16", "w4a16-fast"])
    options = parser.parse_args()
    four_bits = options.recipe != "w8a16"
    with tempfile.TemporaryDirectory() as scratch:
        bundle, saved = Path(scratch, "ours"), Path(scratch, "reference")
        flags = "--model", options.model, "--text", options.text, "--calibration-tokens", options.calibration_tokens
        built = sparkport("build", *flags, "--recipe", options.recipe, "--draft", 0, "--out", bundle)
        ours = sparkport("eval", bundle, "--text", options.eval_text, "--save-reference", saved).result
        print(f"sparkport: KL {ours['kl']:.5f}, top-1 {ours['top1']:.1%}, {built}", flush=True)

        arguments = options.model, options.text, options.calibration_tokens // WINDOW, scratch, four_bits
        built = python("-c", f"from benchmarks.peers import *; quantise_as_they_do(*{arguments!r})")
        checkpoint, session = open_checkpoint(options.model), cpu_session(Path(scratch, "theirs.onnx"))
        reference, scores = load_file(saved), []
        for i, window in enumerate(reference["windows"]):
            logits = run_session(session, feeds_of(checkpoint, window.tolist()))["logits"]
            scores.append(score_tokens(reference[f"logits.{i}"][1:], logits[1:], window[2:]))
        kl, top1 = np.mean([score.kl for score in scores]), np.mean([score.agree for score in scores])
        peer = "AI Hub's form" if four_bits else "onnxruntime"
        print(f"{peer}: KL {kl:.5f}, top-1 {top1:.1%}, {built}")


if __name__ == "__main__":
    main()
