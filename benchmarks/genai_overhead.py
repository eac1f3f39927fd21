"""The CPU's work in genai outside the NPU's graphs, as the cache fills: a plain token, and a client's pass.

Each slice is replaced by a graph with the same ports that hands back constants. The head's says a held-out text, so
that drafts succeed about as often as on a real answer, and all of them once the text repeats. The time that these
stand-ins take by themselves is subtracted.
"""

import argparse
import json
import tempfile
import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from sparkport import api
from sparkport.clients.sparkport_client import Client, og
from sparkport.export.genai.pipeline import HOST_OPTIONS
from sparkport.export.genai.stage import HostGraph
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.held_out import HELD_OUT_TEXTS

_DTYPES = {f"tensor({name})": name for name in ("bool", "uint8", "int16", "uint16", "int64")}


def stand_in(path: Path, text: list[int], data: DataFile) -> list[str]:
    """Replace a slice, and return the inputs of what takes its place."""
    graph, g = onnx.load(path, load_external_data=False).graph, HostGraph(path.stem, data)
    for port in (*graph.input, *graph.output):
        tensor = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        shape = [dim.dim_value for dim in tensor.shape.dim]
        if port in graph.input:
            g.input(port.name, dtype, shape)
        elif port.name != "logits":
            g.output(port.name, g.Identity(np.zeros(shape, dtype)), dtype, shape)
        else:
            ahead = g.Reshape(g.Size(g.input("tokens", "int64", ("count",))), [1, 1])
            if shape[0] > 1:
                ahead = g.ReduceSum(g.cast(g.input("follows", "bool", [shape[0]] * 2), "int64"), [1])
            best = g.Gather(np.array(text), g.Add(g.input("start", "int64", ()), ahead))
            noise = np.random.default_rng(0).normal(20000, 3000, shape).astype(dtype)
            g.output(
                "logits", g.ScatterElements(noise, best, np.full((shape[0], 1), 60000, dtype), axis=1), dtype, shape
            )
    return list(g.save([]).inputs)


def own_ms(files: list[Path]) -> float:
    """Return the least time in which these stand-ins run, with nothing else going on."""
    options, total = onnxruntime.SessionOptions(), 0.0
    options.intra_op_num_threads = 1
    for file in files:
        session = onnxruntime.InferenceSession(file, options)
        feeds = {
            port.name: np.zeros([1 if size == "count" else size for size in port.shape], _DTYPES[port.type])
            for port in session.get_inputs()
        }
        total += min(timeit.repeat(partial(session.run, None, feeds), timer=time.process_time, number=1, repeat=20))
    return 1000 * total


def plain_steps(folder: Path, prompt: list[int], count: int) -> Iterator[list[int]]:
    model = og.Model(str(folder))
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(prompt)
    for _ in range(count):
        generator.generate_next_token()
        yield [0]


def report(name: str, steps: Iterator[list[int]], context: int, less: float) -> None:
    counts, clock = np.array([(len(tokens), time.process_time()) for tokens in steps]).T
    quarter, ms = (4 * counts.cumsum()[1:] / (context + 1)).astype(int), np.diff(clock) * 1000 - less
    means = (f"{ms[quarter == at].mean():.2f} ({counts[1:][quarter == at].mean():.1f})" for at in range(4))
    print(f"{name:24}", *means, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="A quantised one.")
    bundle = Bundle(parser.parse_args().bundle)
    context, slices = bundle.settings.context, tuple(part.name for part in bundle.manifest.slices)
    print("mean ms of CPU a pass (and tokens a pass), by quarter of the context")
    for name in ("english", "code"):
        tokens = bundle.require_tokenizer().encode((HELD_OUT_TEXTS / f"{name}.txt").read_text("utf-8"))
        text = np.resize(tokens, 2 * context).tolist()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            folder = Path(api.package(bundle.folder, out=scratch, cpu=True).package)
            data = DataFile(folder / "stand_ins.data")
            inputs = {
                file.name: stand_in(file, text, data) for file in folder.glob("*.onnx") if file.name.startswith(slices)
            }
            for file in [folder / "genai_config.json", *folder.glob("client_config_*.json")]:
                config = json.loads(file.read_bytes())
                for stage in config["model"]["decoder"]["pipeline"][0].values():
                    if stage["filename"] in inputs:
                        stage |= {"inputs": inputs[stage["filename"]], "session_options": HOST_OPTIONS}
                file.write_text(json.dumps(config))
            about = json.loads((folder / "sparkport_client.json").read_bytes())
            (folder / "sparkport_client.json").write_text(json.dumps(about | {"contexts": [context]}))
            client = Client(folder)
            plain, draft = (own_ms([folder / f"{part}_{role}.onnx" for part in slices]) for role in ("decode", "draft"))
            report(f"{name}, plain", plain_steps(folder, text[:16], context - 16), context, plain)
            report(f"{name}, greedy", client.steps(text[:16], temperature=0), context, draft)
            report(f"{name}, top_p 0.95", client.steps(text[:16], temperature=1, top_k=0, top_p=0.95), context, draft)


if __name__ == "__main__":
    main()
