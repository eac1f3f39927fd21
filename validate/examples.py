"""Record the inputs and outputs of every graph for a real prompt, to check an app's own host code against."""

from collections.abc import Sequence
from pathlib import Path

from sparkport.runtime.backends.base import Backend, Device
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Tensors
from sparkport.runtime.bundle.graph import Graph
from sparkport.runtime.engine.engine import Engine
from sparkport.runtime.engine.session import open_session
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.publishing import publishing
from sparkport.runtime.schema import Record


class RawTensor(Record):
    file: str
    dtype: str
    shape: tuple[int, ...]


class Call(Record):
    graph: str
    inputs: dict[str, RawTensor]
    outputs: dict[str, RawTensor]


class Examples(Device):
    format_version: int = 1
    prompt: list[int]
    answer: list[int]
    calls: list[Call]


def write_examples(bundle: Bundle, backend: Backend, prompt: Sequence[int], out: Path) -> Examples:
    """Run the prompt and one decoded token, and write each call's tensors as raw little-endian files with an index."""
    tokens, calls = list(prompt), list[Call]()
    bundle.check_fits(len(tokens) + 1, "The prompt with one more token")
    if not tokens:
        raise SparkportError("The prompt is empty. Give it some text.")
    with publishing(out) as folder:

        def write(tensors: Tensors, side: str) -> dict[str, RawTensor]:
            index = {}
            for name, array in tensors.items():
                file = f"{len(calls):03}_{side}_{name}.raw"
                (folder / file).write_bytes(array.tobytes())
                index[name] = RawTensor(file=file, dtype=array.dtype.name, shape=array.shape)
            return index

        def recording(graph: Graph, batch: Sequence[Tensors]) -> list[Tensors]:
            [outputs] = backend.run(graph, batch)
            calls.append(Call(graph=graph.path.name, inputs=write(batch[0], "in"), outputs=write(outputs, "out")))
            return [outputs]

        session = open_session(bundle, Engine(bundle, recording))
        answer = int(session.extend(tokens).argmax())
        answers = [answer, int(session.extend([answer]).argmax())]
        examples = Examples(**backend.device.model_dump(), prompt=tokens, answer=answers, calls=calls)
        (folder / "examples.json").write_text(examples.model_dump_json(indent=1), "utf-8")
    return examples
