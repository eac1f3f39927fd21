"""genai's pipeline: the host's work as small CPU graphs around the bundle's own, and the config that orders them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sparkport.export.genai import legacy
from sparkport.export.genai.caches import store
from sparkport.export.genai.inputs import advance, prepare
from sparkport.export.genai.layout import PackageLayout
from sparkport.export.genai.record import CONFIG
from sparkport.export.genai.recurrent import resume
from sparkport.export.genai.scores import SCORES, finish, pick
from sparkport.export.genai.slices import body_stages, slice_graphs, slice_stage
from sparkport.export.genai.stage import HostGraph, PipelineStage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.npu.chips import Chip

HOST_DATA = "host.data"
# genai's sequence also holds the padding of each appended prompt. This leaves room for thousands of turns, in 4 MB.
_MOST_PADDING = 1 << 20
CLIENT_LENGTH = 4 * _MOST_PADDING
_SWITCHES = ("filename", "run_on_prompt", "run_on_token_gen", "session_options")
_STATES = {"key": "key", "value": "value", "conv": "conv_state", "recurrent": "recurrent_state"}
# As float32 they take 2.8 GB. A larger model dequantises them for every token, which is several times slower.
_MOST_FLOAT_WEIGHTS = 700_000_000
# onnxruntime would warn, at every load, that `position` is an input with a default.
HOST_OPTIONS = {"intra_op_num_threads": 1, "log_severity_level": 3}


def stages(layout: PackageLayout, manifest: Manifest, data: DataFile) -> Iterator[PipelineStage]:
    """Give the stages in the order in which they run, and write the host's graphs on the way."""
    yield advance(layout, manifest, data)
    yield from (prepare(layout, key, manifest, data) for key in layout.keys)
    yield from legacy.seed(layout, data)
    if layout.spec.hybrid:
        yield resume(layout, data)
    yield from body_stages(layout, data)
    yield from (store(layout, key, data) for key in layout.keys)
    yield pick(layout, data)
    yield slice_stage(layout, layout.slices[-1], layout.token)
    yield from (finish(layout, key, manifest, data) for key in layout.keys)


def slice_options(chip: Chip | None, dequantise_once: bool = False) -> dict[str, Any]:
    if chip is None:
        return {
            # Further optimisation brings int8 kernels, which round far more than the NPU.
            "graph_optimization_level": "ORT_ENABLE_BASIC" if dequantise_once else "ORT_DISABLE_ALL",
            "session.disable_quant_qdq": "1",
            # Many sessions take turns, so none may keep the cores spinning or hold an arena of its own.
            "session.force_spinning_stop": "1",
            "enable_cpu_mem_arena": False,
            "enable_mem_pattern": False,
        }
    provider = {
        "backend_type": "htp",
        "offload_graph_io_quantization": "0",
        "soc_model": str(chip.soc_model),
        "htp_arch": str(chip.htp),
        "vtcm_mb": str(chip.vtcm_mb),
        "htp_graph_finalization_optimization_mode": "3",
        "htp_performance_mode": "burst",
        "rpc_control_latency": "100",
    }
    return {"intra_op_num_threads": 1, "session.disable_cpu_ep_fallback": "1", "provider_options": [{"qnn": provider}]}


class Pipelines:
    """A writer of the plain config and of the clients' overlays on it. `layouts` has the plain one first."""

    def __init__(self, layouts: Sequence[PackageLayout], data: DataFile, chip: Chip | None, shared: bool) -> None:
        self._layouts, self._data, self._chip, self._shared = layouts, data, chip, shared
        self._plain: dict[str, Any] = {}

    def write_plain(self, manifest: Manifest) -> None:
        layout = self._layouts[0]
        self._plain = self._entries(layout, stages(layout, manifest, self._data))
        self._write(CONFIG, _config(layout, self._plain))

    def write_overlay(self, name: str, layout: PackageLayout, own: Iterable[PipelineStage]) -> None:
        """Write a client's overlay, which switches the plain stages off.

        genai updates a stage of the same name and appends any other, so none can be removed.
        """
        g = HostGraph("nothing", self._data)
        g.output("nothing", g.Identity(0), "int64", ())
        off = {key: value for key, value in self._entry(layout, g.save([])).items() if key in _SWITCHES}
        entries = {f"client.{name}": entry for name, entry in self._entries(layout, own).items()}
        decoder = {"num_hidden_layers": layout.spec.layers + 1, "pipeline": [dict.fromkeys(self._plain, off) | entries]}
        model = {"context_length": CLIENT_LENGTH, "decoder": decoder}
        self._write(name, {"model": model, "search": {"max_length": CLIENT_LENGTH}})

    def _entries(self, layout: PackageLayout, stages: Iterable[PipelineStage]) -> dict[str, Any]:
        """Return a config's entries, with every graph of a shared binary among them.

        QNN's plugin keeps a graph that was not loaded, and then fails the next load.
        """
        entries = {stage.name: self._entry(layout, stage) for stage in stages}
        for part in layout.slices if self._shared else ():
            for other, key in slice_graphs(self._layouts, part).values():
                idle = replace(slice_stage(other, part, key), keys=())
                entries.setdefault(idle.name, self._entry(layout, idle))
        return entries

    def _entry(self, layout: PackageLayout, stage: PipelineStage) -> dict[str, Any]:
        weights = sum(weight.elements for part in layout.slices for weight in part.quantised_weights.values())
        often = layout.token in stage.keys and weights <= _MOST_FLOAT_WEIGHTS
        return {
            "filename": stage.file,
            "inputs": stage.inputs,
            "outputs": stage.outputs,
            "output_names_forwarder": stage.forward,
            "run_on_prompt": any(key.role == "prefill" for key in stage.keys),
            "run_on_token_gen": any(key.role != "prefill" for key in stage.keys),
            "is_lm_head": stage.last_chunk_only,
            "session_options": slice_options(self._chip, often) if stage.on_npu else HOST_OPTIONS,
        }

    def _write(self, name: str, config: dict[str, Any]) -> None:
        self._data.path.with_name(name).write_bytes(json.dumps(config, indent=1).encode())


def _config(layout: PackageLayout, pipeline: dict[str, Any]) -> dict[str, Any]:
    spec, chat, chunk = layout.spec, layout.bundle.manifest.chat, layout.prompt.tokens
    pad = spec.vocab  # no token, since a model's own pad can occur in a prompt
    length = layout.context + min(layout.context * (chunk - 1), _MOST_PADDING) + 1
    decoder = {
        "hidden_size": spec.hidden,
        "head_size": spec.head_dim,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "num_hidden_layers": spec.layers,
        "sliding_window": {
            "window_size": chunk,
            "alignment": "left",
            "slide_inputs": True,
            "slide_key_value_cache": False,
        },
        "inputs": {f"past_{name}_names": f"past.%d.{state}" for name, state in _STATES.items()},
        "outputs": {"logits": SCORES}
        | {f"present_{name}_names": f"present.%d.{state}" for name, state in _STATES.items()},
        "pipeline": [pipeline],
    }
    model = {
        "type": "decoder-pipeline",
        "vocab_size": spec.vocab,
        "context_length": length,
        "bos_token_id": pad if chat.bos is None else chat.bos,
        "eos_token_id": list(chat.stop) or [pad],
        "pad_token_id": pad,
        "decoder": decoder,
    }
    search = {"do_sample": False, "max_length": length, "past_present_share_buffer": True}
    return {"model": model, "search": search}
