"""Inputs and outputs of every graph for a real prompt, to check a port of the host's side against."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runtime.backends.base import Backend
from runtime.bundle import Bundle
from runtime.encoding import Tensors
from runtime.engine import Engine
from runtime.errors import SparkportError
from runtime.files import replacing
from runtime.graph import Graph

VERSION = 1


def write_examples(bundle: Bundle, backend: Backend, prompt: Sequence[int], out: Path) -> dict[str, Any]:
    """The prompt and then one decoded token: each call's tensors as raw little-endian files, and their index."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SparkportError(f"{out} is not empty, so it is left alone. Choose another --out.")
    tokens, calls = bundle.with_first_token(prompt), list[dict[str, Any]]()
    bundle.check_fits(len(tokens) + 1, "The prompt with one more token")
    fed = tokens[bundle.manifest.first_token is not None :]
    if not fed:
        raise SparkportError("The prompt is empty. Give it some text.")
    with replacing(out) as folder:
        folder.mkdir()

        def write(tensors: Tensors, side: str) -> dict[str, Any]:
            index = {}
            for name, array in tensors.items():
                file = f"{len(calls):03}_{side}_{name}.raw"
                array.tofile(folder / file)
                index[name] = {"file": file, "dtype": array.dtype.name, "shape": array.shape}
            return index

        def recording(graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
            [outputs] = backend.run(graph, batch)
            calls.append({"graph": graph.path.name, "inputs": write(batch[0], "in"), "outputs": write(outputs, "out")})
            return [outputs]

        engine = Engine(bundle, recording)
        answer = int(engine.forward(fed).argmax())
        answers = [answer, int(engine.forward([answer]).argmax())]
        index = {
            "format_version": VERSION,
            **backend.device.model_dump(),
            "prompt": tokens,
            "answer": answers,
            "calls": calls,
        }
        (folder / "examples.json").write_text(json.dumps(index, indent=1), "utf-8")
        if out.exists():
            out.rmdir()
    return index
