"""Describe the public surface, the same way for the release that is pinned and for the code under test.

Command lines run in a folder that holds the frozen files, and write under `new/`.
"""

import inspect
import json
import queue
import re
import threading
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import onnx
import openai
from typer.main import get_command

SIZES = "--context 32 --chunk 8 --draft 4"
LAYER = "--model source --layers 0:1 --context 16"
LITTLE_TEXT = "--calibration-tokens 64"

BUILDS = {
    f"{recipe}-{layout}": f"build --model source --recipe {recipe} --cache-layout {layout} {SIZES} {more}"
    for recipe, more in {"fp32": "", "fp16": "", "w8a16": LITTLE_TEXT, "w4a16": LITTLE_TEXT}.items()
    for layout in ("ring", "roll")
} | {
    f"export-{layers}-{layout}": f"export --model source --layers {layers} --cache-layout {layout} --context 32"
    for layers in ("all", "sliding", "full")
    for layout in ("ring", "roll")
}

RUNS = {
    "build": f"build --model source {SIZES} {LITTLE_TEXT} --max-kl 10 --out new/built",
    "export": f"export {LAYER} --out new/exported",
    "export-onnx": f"export {LAYER} --out new/layer.onnx",
    "capture": f"capture {LAYER} --samples 3 --out new/acts.npz",
    "calibrate": "calibrate layer --acts acts.npz --out new/calibrated",
    "compile": "compile layer --soc 8elite",
    "generate": "generate w8a16 --prompt Hi --max-tokens 4",
    "examples": "examples w8a16 --prompt Hi --out new/examples",
    "activations": "activations source new/activations --prompt Hello --layer 0",
    "estimate": "estimate layer",
    "estimate-config": f"estimate --config source/config.json --layers 0:1 {SIZES}",
    "bench": "bench w8a16 --runs 1 --ops",
    "doctor": "doctor --backend cpu",
    "verify": "verify --bundle layer --model source --out new/parity.json",
    "eval": "eval w8a16 --model source --windows 2 --window-tokens 8",
    "bisect": "bisect w8a16 --model source --tokens 10",
    "bisect-fault": "bisect clipped --model source --tokens 10",
    "stages": "stages w8a16 --tokens 10 --hashes new/hashes.json",
    "stages-plan": "stages w8a16 --plan",
    "diff-hashes": "diff-hashes hashes.json other-hashes.json",
    "gate": "gate w8a16 --reference eval.reference --model source --cases cases.json",
    "report": "report w8a16 --bisection bisection.json --model source --out new/report.html",
}
RUNS_SINCE_V2 = {
    "package": "package w8a16 --cpu --embedding-bits 8 --out new/package",
    "package-bundle": "package w8a16 --cpu --format bundle --out new/cut",
    "gate-package": "gate package --source outliers-w8a16",
    "info": "info w8a16",
    "info-package": "info package",
    "compare": "compare w8a16 w4a16 --model source --windows 2 --window-tokens 8 --out new/compare",
}
NEED_QNN = {"compile", "estimate", "estimate-config"}

_ASKED = {"model": "any", "max_tokens": 3, "temperature": 0}
_CHAT = _ASKED | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = {
    "models": ("GET", "/models", None),
    "chat": ("POST", "/chat/completions", _CHAT),
    "chat-stream": ("POST", "/chat/completions", _CHAT | _STREAM),
    "completion": ("POST", "/completions", _ASKED | {"prompt": "Hi", "echo": True, "logprobs": 0}),
    "completion-stream": ("POST", "/completions", _ASKED | _STREAM | {"prompt": [0, 17]}),
    "too-long": ("POST", "/completions", _ASKED | {"prompt": [17] * 99}),
}

# The keys of these objects are data, such as the names of files and stages.
_MAPS = {"files", "arrays", "shapes", "clipped_stages", "inputs", "outputs", "top_logprobs"}


def json_keys(value, prefix=""):
    """Every key's path, such as `checks[].name`."""
    if isinstance(value, list):
        return {path for item in value for path in json_keys(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    if prefix.rpartition(".")[2] in _MAPS:
        return {path for item in value.values() for path in json_keys(item, f"{prefix}.*")}
    paths = {f"{prefix}.{key}".removeprefix("."): item for key, item in value.items()}
    return set(paths).union(*(json_keys(item, path) for path, item in paths.items()))


def command_lines(app):
    """For the program and each command, its flags by every spelling, and its arguments by position."""
    program = get_command(app)
    return {name: _parameters(command) for name, command in {"sparkport": program, **program.commands}.items()}


def _parameters(command):
    hints = get_type_hints(command.callback)
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    described = {f"argument {i}": _accepts(p, hints) for i, p in enumerate(arguments, 1)}
    for option in (p for p in command.params if p.param_type_name == "option"):
        described |= dict.fromkeys([*option.opts, *option.secondary_opts], _accepts(option, hints))
    return described


def _accepts(parameter, hints):
    traits = {
        "switch" if getattr(parameter, "is_flag", False) else "value": True,
        "optional": not parameter.required,
        "repeated": parameter.multiple or parameter.nargs == -1,
    }
    choices = _choices(hints.get(parameter.name))
    return " ".join([*(name for name, holds in traits.items() if holds), *(f"={choice}" for choice in choices)])


def _choices(hint):
    if get_origin(hint) is Literal:
        return get_args(hint)
    return [choice for part in get_args(hint) for choice in _choices(part)]


def keywords(function):
    """Each parameter, with its position if it has one, and its default."""
    return [
        p.name + f" at {i}" * (p.kind is not p.KEYWORD_ONLY) + f" = {p.default!r}" * (p.default is not p.empty)
        for i, p in enumerate(inspect.signature(function).parameters.values())
    ]


def api_keywords(api):
    return {name: keywords(getattr(api, name)) for name in api.__all__ if name != "SparkportError"}


def http_answers(api, bundle):
    """Serve the bundle, and return the status and the JSON keys of the answer to each of REQUESTS."""
    ready = queue.Queue()
    thread = threading.Thread(target=api.serve, args=[bundle], kwargs={"port": 0, "on_ready": ready.put})
    thread.start()
    server = ready.get(timeout=60)
    try:
        with openai.DefaultHttpxClient(base_url=server.url, trust_env=False) as client:
            answers = {name: client.request(verb, path, json=body) for name, (verb, path, body) in REQUESTS.items()}
    finally:
        server.stop()
        thread.join()
    return {name: [f"status {answer.status_code}", *sorted(_keys(answer))] for name, answer in answers.items()}


def _keys(answer):
    events = re.findall(r"^data: (\{.*)", answer.text, re.M)
    return json_keys([json.loads(event) for event in events] or answer.json())


def genai_loop(package, prompt, steps):
    """Return the greedy tokens and their logits from the loop that docs/ship.md describes."""
    import onnxruntime_genai as og

    model, tokens, logits = og.Model(str(package)), [], []
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(prompt)
    while len(tokens) < steps and not generator.is_done():
        logits.append(generator.get_logits().ravel())
        generator.generate_next_token()
        tokens += generator.get_next_tokens().tolist()
    return tokens, np.stack(logits)


def graph_ports(bundle):
    """Each graph file's inputs and outputs, as `in x FLOAT [1, 1, 32]`."""
    graphs = {file.name: onnx.load(file, load_external_data=False).graph for file in sorted(bundle.glob("*.onnx"))}
    return {
        name: sorted([*(_port("in", port) for port in graph.input), *(_port("out", port) for port in graph.output)])
        for name, graph in graphs.items()
    }


def _port(side, port):
    tensor = port.type.tensor_type
    shape = [dim.dim_value for dim in tensor.shape.dim]
    return f"{side} {port.name} {onnx.TensorProto.DataType.Name(tensor.elem_type)} {shape}"


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))
