"""genai's pipeline: the host's work as small CPU graphs around the bundle's own, and the config that orders them."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from sparkport.export.genai import legacy
from sparkport.export.genai.caches import lend, store
from sparkport.export.genai.inputs import advance, prepare
from sparkport.export.genai.layout import Layout
from sparkport.export.genai.record import CONFIG
from sparkport.export.genai.scores import SCORES, finish, pick
from sparkport.export.genai.slices import slice_stage
from sparkport.export.genai.stage import Stage
from sparkport.export.writer import DataFile
from sparkport.runtime.bundle.manifest import Manifest
from sparkport.runtime.npu.chips import Chip

HOST_DATA = "host.data"
# genai's sequence also holds the padding of each appended prompt. This leaves room for thousands of turns, in 4 MB.
_MOST_PADDING = 1 << 20
_STATES = {"key": "key", "value": "value", "conv": "conv_state", "recurrent": "recurrent_state"}
# As float32 they take 2.8 GB. A larger model dequantises them for every token, which is several times slower.
_MOST_FLOAT_WEIGHTS = 700_000_000
# onnxruntime would warn, at every load, that `position` is an input with a default.
HOST_OPTIONS = {"intra_op_num_threads": 1, "log_severity_level": 3}


def stages(layout: Layout, manifest: Manifest, data: DataFile) -> Iterator[Stage]:
    """Give the stages in the order in which they run, and write the host's graphs on the way."""
    *body, head = layout.slices
    yield advance(layout, manifest, data)
    yield from (prepare(layout, key, manifest, data) for key in layout.keys)
    yield from legacy.seed(layout, data)
    for part, key in product(body, layout.keys):
        yield from lend(layout, part, key, data)
        yield slice_stage(layout, part, key)
    yield from (store(layout, key, data) for key in layout.keys)
    yield pick(layout, data)
    yield slice_stage(layout, head, layout.token)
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


def write_pipeline(layout: Layout, manifest: Manifest, folder: Path, chip: Chip | None) -> None:
    spec, chat, chunk = layout.spec, layout.bundle.manifest.chat, layout.prompt.tokens
    written = list(stages(layout, manifest, DataFile(folder / HOST_DATA)))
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
        "pipeline": [{stage.name: _entry(layout, stage, chip) for stage in written}],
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
    (folder / CONFIG).write_bytes(json.dumps({"model": model, "search": search}, indent=1).encode())


def _entry(layout: Layout, stage: Stage, chip: Chip | None) -> dict[str, Any]:
    small = sum(w.elements for part in layout.slices for w in part.quantised_weights.values()) <= _MOST_FLOAT_WEIGHTS
    return {
        "filename": stage.file,
        "inputs": stage.inputs,
        "outputs": stage.outputs,
        "output_names_forwarder": stage.forward,
        "run_on_prompt": layout.prompt in stage.keys,
        "run_on_token_gen": layout.token in stage.keys,
        "is_lm_head": stage.last_chunk_only,
        "session_options": slice_options(chip, small and layout.token in stage.keys) if stage.on_npu else HOST_OPTIONS,
    }
