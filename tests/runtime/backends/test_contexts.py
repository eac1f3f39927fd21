"""A bundle with graphs for two contexts: its cache in bound buffers, its times and its memory."""

from math import prod

import numpy as np
import pytest

from sparkport.api import choices
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.engine import Engine
from sparkport.runtime.npu import memory
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.npu.memory import npu_memory
from sparkport.validate.bench import time_bundle
from tests.tiny import write_checkpoint


@pytest.fixture(scope="module")
def bundle(make, tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("one-layer"), "llama", num_hidden_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choices, "SHORTER_CONTEXTS", (8,))
        flags = "--context", 16, "--chunk", 4, "--draft", 0, "--quick", "--calibration-tokens", 128
        return Bundle(make("build", "--model", model, *flags))


def test_a_cache_in_bound_buffers_gives_the_same_logits_and_is_never_copied(bundle, local):
    bound, plain = local.engine(bundle), Engine(bundle, local.run)
    for tokens in ([5, 6, 7, 8], [9], [10, 11, 12], [13]):  # it outgrows the short context in the third
        before = local.copied_bytes()
        np.testing.assert_array_equal(bound.forward(tokens), plain.forward(tokens))
    graph = bundle.manifest.slices[0].graphs["decode"]
    others = [port for name, port in (graph.inputs | graph.outputs).items() if "_cache_" not in name]
    assert local.copied_bytes() - before == sum(2 * prod(port.shape) for port in others)


@pytest.mark.slow
def test_bench_times_each_graph_once(bundle, local):
    result = time_bundle(bundle, local, 1)
    layer, head = ([(g.graph, g.context) for g in result.graphs if g.slice == p.name] for p in bundle.manifest.slices)
    assert layer == [("decode_8", 8), ("prefill_8", 8), ("decode", 16), ("prefill", 16)] and head == layer[2:]
    assert result.copied_bytes_per_token > 0


def test_the_shorter_context_is_the_first_to_be_left_out(bundle, monkeypatch):
    chip, sizes = find_chip("8gen1"), bundle.spec.sizes(0)
    whole = npu_memory(bundle, chip)
    assert whole.cache == len(("decode", "prefill")) * (8 + 16) * 2 * sizes.kv_heads * sizes.head_dim * 2
    monkeypatch.setattr(memory, "PROCESS_BYTES", whole.total - 1)
    assert npu_memory(bundle, chip).left_out == ("decode_8", "prefill_8")


def test_a_worker_loads_only_the_graphs_that_fit(bundle, local, monkeypatch, capsys):
    monkeypatch.setattr(local, "device", local.device.replace(soc="8gen1"))
    assert local.engine(bundle).widest() == 4
    monkeypatch.setattr(memory, "PROCESS_BYTES", 1)
    assert local.engine(bundle).widest() == 1 and "a process may hold" in capsys.readouterr().err
