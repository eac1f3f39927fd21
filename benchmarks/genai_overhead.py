"""genai's own work for a greedy token, outside the slices, beside our runtime's, as the cache fills.

In the package each slice is replaced by a graph with the same ports that only hands back constants.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.host_overhead import Replaying
from sparkport import api
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.generate.model import Model


def stub(path: Path, token: int) -> None:
    model = onnx.load(path, load_external_data=False)
    nodes, constants = [], []
    for port in model.graph.output:
        tensor = port.type.tensor_type
        values = np.zeros(
            [dim.dim_value for dim in tensor.shape.dim], helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        )
        if port.name == "logits":
            values[:, token] = 1
        constants.append(numpy_helper.from_array(values, f"{port.name}.constant"))
        nodes.append(helper.make_node("Identity", [constants[-1].name], [port.name]))
    model.graph.CopyFrom(helper.make_graph(nodes, "stub", model.graph.input, model.graph.output, constants))
    onnx.save(model, path)


def genai_tokens(bundle: Bundle, prompt: list[int]) -> Iterator[None]:
    import onnxruntime_genai as og

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        api.package(bundle.folder, out=folder, cpu=True)
        config = json.loads(Path(folder, "genai_config.json").read_bytes())
        for name, stage in config["model"]["decoder"]["pipeline"][0].items():
            if name.startswith(tuple(part.name for part in bundle.manifest.slices)):
                stub(Path(folder, stage["filename"]), prompt[-1])
        model = og.Model(folder)
        generator = og.Generator(model, og.GeneratorParams(model))
        generator.append_tokens(prompt)
        for _ in range(bundle.settings.context - len(prompt)):
            generator.generate_next_token()
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    bundle = Bundle(parser.parse_args().bundle)
    prompt = bundle.require_tokenizer().encode_chat([{"role": "user", "content": "Hello"}])
    ours = Model(bundle, Replaying()).generate_tokens(prompt, speculate=False)
    print("median ms of CPU a token, by quarter of the context")
    for name, tokens in (("genai", genai_tokens(bundle, prompt)), ("sparkport", ours)):
        quarters = np.array_split(np.diff([time.process_time() for _ in tokens]) * 1000, 4)
        print(f"{name:10}", *(f"{np.median(part):.3f}" for part in quarters))


if __name__ == "__main__":
    main()
