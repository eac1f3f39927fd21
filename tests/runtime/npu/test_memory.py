import onnx
import pytest

from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.npu import memory
from sparkport.runtime.npu.chips import find_chip
from sparkport.runtime.npu.loaders import read_ports
from sparkport.runtime.npu.memory import npu_memory, too_large
from tests.tiny import write_checkpoint

SHARING, APART = find_chip("8elite"), find_chip("8gen1")


def test_the_count_follows_the_files(w8_bundle, checkpoint):
    bundle = Bundle(w8_bundle)
    counted, slices = npu_memory(bundle, SHARING), bundle.manifest.slices
    stored = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    assert counted.weights == pytest.approx(stored / bundle.embedding.itemsize, rel=0.1)  # the head is tied
    ports = [port for part in slices for graph in bundle.graphs(part) for port in read_ports(graph.path).inputs]
    assert counted.cache == sum(2 * p.shape[1] * p.shape[2] * p.shape[3] for p in ports if "_cache_" in p.name) > 0
    assert counted.total == counted.weights + counted.cache + counted.buffers + counted.working
    assert npu_memory(bundle, APART).weights == 3 * counted.weights and counted.fits and not counted.left_out


def test_a_chip_that_cannot_share_leaves_out_draft_and_then_prefill(w8_bundle, monkeypatch):
    bundle = Bundle(w8_bundle)
    for left_out in (("draft",), ("prefill", "draft")):
        monkeypatch.setattr(memory, "PROCESS_BYTES", npu_memory(bundle, APART).total - 1)
        counted = npu_memory(bundle, APART)
        assert counted.fits and counted.left_out == left_out
    monkeypatch.setattr(memory, "PROCESS_BYTES", counted.total - 1)
    assert not npu_memory(bundle, APART).fits


def test_too_large_is_known_from_the_sizes(w8_bundle):
    """Its MLPs alone have 4 layers * 3 * 1,280 * 250,000 = 3.84 billion weights."""
    bundle = Bundle(w8_bundle)
    spec, settings = bundle.spec.replace(hidden=1280, mlp=250_000), bundle.settings
    slices = [(part.layer_range, part.head) for part in bundle.manifest.slices]
    assert "3.58 GiB of weights" in too_large(spec, settings, slices, SHARING)
    assert too_large(spec, settings.replace(recipe="w4a16"), slices, APART) is None


@pytest.mark.slow
def test_working_memory_is_the_compilers_figure_once_there_is_one(make, tmp_path, emulator):
    source = write_checkpoint(tmp_path, "llama", num_hidden_layers=1, num_key_value_heads=4, head_dim=128)
    flags = "--context", 2000, "--draft", 0, "--kv-bits", 8, "--quick", "--calibration-tokens", 256
    bundle = Bundle(make("build", "--model", source, *flags, "--soc", "6490"))
    loaders = [
        onnx.load(bundle.folder / file) for binary in bundle.manifest.binaries for file in binary.graphs.values()
    ]
    spilled = sum(onnx.helper.get_node_attr_value(loader.graph.node[0], "max_size") for loader in loaders)
    assert npu_memory(bundle, find_chip("6490")).working == spilled > 1 << 20
