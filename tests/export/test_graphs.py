import numpy as np
import onnx
import pytest

from sparkport.export.plan import GRAPH_BYTES, plan_slices
from sparkport.models.checkpoint import Source
from sparkport.models.source import open_checkpoint
from sparkport.runtime.bundle.manifest import Settings
from tests.bundles import manifest, ports
from tests.tiny import SHARED, needs_shared, write_checkpoint


@pytest.mark.parametrize(("layout", "slots", "keys", "new"), [("auto", 7, 8, 1), ("ring", 7, 8, 1), ("roll", 8, 8, 8)])
def test_the_decode_graph_has_the_documented_signature(make, checkpoint, layout, slots, keys, new):
    bundle = make(
        "export", "--model", checkpoint, "--layers", "2:4", "--no-lm-head", "--context", 20, "--cache-layout", layout
    )
    [graph] = manifest(bundle)["decode_graphs"]
    shapes = {
        "x": [1, 1, 64],
        "hidden": [1, 1, 64],
        **dict.fromkeys(["cos_sw", "sin_sw"], (1, 1, 1, 32)),
        **dict.fromkeys(["cos_full", "sin_full"], (1, 1, 1, 8)),
        "mask_sw": [1, 1, 1, keys],
        "mask_full": [1, 1, 1, 21],
        **dict.fromkeys(["k_cache_0", "v_cache_0"], (1, 2, slots, 32)),
        **dict.fromkeys(["k_cache_1", "v_cache_1"], (1, 2, 20, 32)),
        **dict.fromkeys(["k_new_0", "v_new_0"], (1, 2, new, 32)),
        **dict.fromkeys(["k_new_1", "v_new_1"], (1, 2, 1, 32)),
    }
    assert ports(bundle / graph) == {name: ("float32", list(shape)) for name, shape in shapes.items()}
    onnx.checker.check_model(bundle / graph, full_check=True)


def test_every_graph_of_a_build_passes_the_checker(fp32_bundle, w8_bundle, w4_bundle):
    graphs = [graph for bundle in (fp32_bundle, w8_bundle, w4_bundle) for graph in bundle.glob("*.onnx")]
    assert len(graphs) == 18
    for graph in graphs:
        onnx.checker.check_model(graph, full_check=True)


def test_one_file_holds_the_head_and_leaves_out_unused_inputs(cli, checkpoint, tmp_path):
    run = cli(
        "export", "--model", checkpoint, "--layers", "full", "--context", 20, "--out", tmp_path / "a b" / "é.onnx"
    )
    assert run.status == 0 and "KV cache at 16 bits: 5.0 KiB" in run.out
    assert sorted(path.name for path in (tmp_path / "a b").iterdir()) == ["é.onnx", "é.onnx.data"]
    found = ports(tmp_path / "a b" / "é.onnx")
    assert found["logits"] == ("float32", [1, 300]) and not {"hidden", "cos_sw", "mask_sw"} & found.keys()
    onnx.checker.check_model(tmp_path / "a b" / "é.onnx", full_check=True)


@pytest.mark.parametrize("layout", ["ring", "roll", "auto"])
@pytest.mark.parametrize("context", [1, 7, 8, 21])
def test_float_export_equals_the_reference(cli, checkpoint, tmp_path, layout, context):
    flags = "--context", context, "--cache-layout", layout, "--out", tmp_path / "parity.json", "--json"
    result = cli("verify", "--model", checkpoint, *flags).json
    assert result["logits_snr_db"] >= 90 and result["top5_agree"]


@pytest.mark.parametrize(("gelu", "low", "high"), [("tanh", 45, 90), ("sigmoid", 15, 60)])
def test_gelu_variants_are_near_but_not_exact(cli, checkpoint, tmp_path, gelu, low, high):
    result = cli(
        "verify", "--model", checkpoint, "--context", 12, "--gelu", gelu, "--out", tmp_path / "p", "--json"
    ).json
    assert result["gelu_mode"] == gelu and low < result["logits_snr_db"] < high


def test_an_fp16_bundle_runs_on_the_cpu(cli, make, checkpoint):
    bundle = make("build", "--model", checkpoint, "--recipe", "fp16", "--context", 24, "--chunk", 8)
    assert ports(bundle / "head_decode.onnx")["logits"][0] == "float16"
    assert 40 < cli("eval", bundle, "--json").json["snr_db"] < 90


def test_a_simplified_export_is_the_same_model(cli, make, checkpoint, tmp_path):
    bundle = make("export", "--model", checkpoint, "--context", 12, "--simplify")
    onnx.checker.check_model(bundle / manifest(bundle)["decode_graphs"][0])
    assert cli("verify", "--bundle", bundle, "--out", tmp_path / "p", "--json").json["logits_snr_db"] >= 90
    assert cli("calibrate", bundle, "--quick", "--out", tmp_path / "q").status == 0


def test_a_large_tokenizer_is_scored_in_pieces(cli, make, tmp_path):
    folder = write_checkpoint(tmp_path / "m", "llama", vocab_size=20000, num_hidden_layers=1)
    for recipe, floor in (("fp32", 90), ("w8a16", 30)):
        bundle = make("build", "--model", folder, "--context", 12, "--recipe", recipe, "--quick")
        assert cli("verify", bundle, "--out", tmp_path / "p", "--json").json["logits_snr_db"] >= floor


@pytest.mark.parametrize("layers", ["0:5", "3:3", "4:2", "-1:2", "one", "1"])
def test_bad_layers_are_refused_and_leave_nothing(cli, checkpoint, tmp_path, layers):
    assert cli("export", "--model", checkpoint, f"--layers={layers}", "--out", tmp_path / "b").refused("--layers")
    assert not list(tmp_path.iterdir())


def test_layer_names(checkpoint):
    spec = open_checkpoint(str(checkpoint)).spec
    found = [spec.parse_layers(text) for text in ("all", "sliding", "full", "1:3", "2:")]
    assert found == [range(4), range(1), range(3, 4), range(1, 3), range(2, 4)]


@needs_shared
@pytest.mark.parametrize("size", ["1.7b", "4b"])
@pytest.mark.parametrize("chunk", [None, 128])
def test_published_models_are_sliced_within_the_limit(size, chunk):
    spec = open_checkpoint(Source(config=str(SHARED / "models" / f"spark-{size}" / "config.json"))).spec
    plan = plan_slices(spec, Settings(layers=(0, spec.layers), head=True, recipe="fp16", chunk=chunk))
    assert [layer for part in plan for layer in part.layers] == list(range(spec.layers)) and plan[-1].head
    for part in plan:
        shapes = [spec.layer_shapes(layer) for layer in part.layers] + [spec.head_shapes()] * part.head
        assert 2 * sum(np.prod(shape) for tensors in shapes for shape in tensors.values()) < GRAPH_BYTES
