"""MLX and compressed-tensors checkpoints, written and decoded by their own libraries."""

import json
import shutil

import numpy as np
import pytest

from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from sparkport.validate.gate.packed.packing import Packing
from sparkport.validate.gate.packed.runners import differing_settings, runners_for
from tests.families import write_model
from tests.models.editing import IDS, edit_json, edit_tensors, snr, tensors_of
from tests.models.writers import as_published, write_compressed, write_mlx
from tests.tiny import write_checkpoint

UP = "model.layers.1.mlp.up_proj"
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
ROWS = {"num_bits": 8, "strategy": "channel"}
VENDOR = [(["Linear"], GROUPS, "pack-quantized"), (["re:.*out_proj", "lm_head"], ROWS, "int-quantized")]
GATES = ["re:.*g_proj"]


def assert_decodes_to(folder, decoded, source):
    checkpoint = open_checkpoint(folder)
    for name, place in checkpoint.places.items():
        stored = [decoded[tensor] for tensor in checkpoint.stored_names(name)]
        rows = place.rows if stored[0].shape == place.shape else slice(None)
        experts = stored[0] if stored[0].ndim == 3 else stored
        expected = np.concatenate([expert[rows] for expert in experts])
        np.testing.assert_array_equal(checkpoint.weight(name), expected, name, strict=True)
        np.testing.assert_array_equal(checkpoint.weight(name, slice(37, 61)), expected[37:61], name)
    packing = Packing(folder, source)
    assert differing_settings(runners_for(packing)) == []
    for finding in (packing.check_packed_modules(), packing.check_other_tensors()):
        assert finding.problems == ()
        assert finding.checked >= 9
    return checkpoint


def mixed(path, _module):
    return not path.endswith("g_proj") and ({"bits": 8, "group_size": 32} if "out_proj" in path else True)


@pytest.mark.parametrize(
    ("architecture", "dtype", "options"),
    [
        ("spark", "bfloat16", {"quant_predicate": mixed}),
        ("llama", "float16", {"q_bits": 8, "q_group_size": 128}),
        ("qwen2", "float32", {"q_bits": 3, "q_group_size": 32}),
        ("qwen3", "bfloat16", {"q_bits": 6}),
    ],
)
def test_mlx_weights_equal_the_librarys(tmp_path, capsys, architecture, dtype, options):
    pytest.importorskip("mlx_lm")
    keys = {"hidden_size": 128, "tie_word_embeddings": architecture != "spark"}
    source = write_checkpoint(tmp_path / "source", architecture, dtype=dtype, **keys)
    checkpoint = assert_decodes_to(tmp_path / "mlx", write_mlx(source, tmp_path / "mlx", **options), source)
    assert checkpoint.raw("embedding.weight").dtype == np.float32
    assert checkpoint.tokenizer().chat == open_checkpoint(source).tokenizer().chat
    assert "already quantised (MLX" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "groups"),
    [
        ("bfloat16", VENDOR),
        ("float16", [(["Linear"], GROUPS | {"symmetric": True}, "pack-quantized")]),
        ("float32", [(["Linear", "Embedding"], ROWS | {"symmetric": False}, "pack-quantized")]),
        ("bfloat16", [(["Linear"], GROUPS | {"num_bits": 3}, "pack-quantized")]),
        ("bfloat16", [(["Linear"], {"num_bits": 8, "strategy": "tensor", "symmetric": False}, "int-quantized")]),
    ],
)
def test_compressed_tensors_weights_equal_the_librarys(tmp_path, dtype, groups):
    source = write_checkpoint(tmp_path / "source", dtype=dtype, tie_word_embeddings=False)
    decoded = write_compressed(source, tmp_path / "packed", groups, GATES)
    checkpoint = assert_decodes_to(tmp_path / "packed", decoded, source)
    assert checkpoint.quantised.startswith("compressed-tensors")
    assert 2 < snr(Reference(open_checkpoint(source)).logits(IDS), Reference(checkpoint).logits(IDS)) < 60


@pytest.mark.parametrize(
    "family",
    [
        "gemma4_moe",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("gemma4_multimodal", "gemma3", "granitemoe", "qwen3_moe")),
    ],
)
def test_mlx_forms_of_gemma_and_of_experts_equal_the_librarys(tmp_path, family):
    pytest.importorskip("mlx_lm")
    source = write_model(tmp_path / "source", family, intermediate_size=64)
    as_published(source)
    checkpoint = assert_decodes_to(tmp_path / "mlx", write_mlx(source, tmp_path / "mlx", q_group_size=32), source)
    assert 2 < snr(Reference(open_checkpoint(source)).logits(IDS), Reference(checkpoint).logits(IDS)) < 60


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_compressed_experts_equal_the_librarys(tmp_path, family):
    source = write_model(tmp_path / "source", family, intermediate_size=64)
    ignore = ["re:.*mlp.gate$", "re:.*router.*"]
    decoded = write_compressed(source, tmp_path / "packed", [(["Linear"], GROUPS, "pack-quantized")], ignore)
    assert_decodes_to(tmp_path / "packed", decoded, source)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def vendor(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor") / "packed"
    write_compressed(source, folder, VENDOR, GATES)
    return folder


@pytest.fixture
def packed(vendor, tmp_path):
    return shutil.copytree(vendor, tmp_path / "packed")


def redeclare(folder, change):
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    change(quantization)
    edit_json(folder / "config.json", quantization_config=quantization)


def four_bit(quantization):
    return next(g["weights"] for g in quantization["config_groups"].values() if g["weights"]["num_bits"] == 4)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda q: four_bit(q).update(num_bits=8), "weight_packed"),
        (lambda q: four_bit(q).update(group_size=64), "weight_scale"),
        (lambda q: four_bit(q).update(symmetric=True), "declared symmetric"),
        (lambda q: q.update(ignore=[]), "g_proj is stored as floats"),
        (lambda q: q["ignore"].append(UP), "no entry of config_groups"),
    ],
)
def test_modules_that_differ_from_the_config_fail(packed, source, change, problem):
    redeclare(packed, change)
    finding = Packing(packed, source).check_packed_modules()
    assert not finding.passed
    assert problem in finding.problems[0]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({f"{UP}.weight_zero_point": None}, "no weight_zero_point"),
        ({f"{UP}.weight_scale": np.full((128, 2), np.nan, np.float32)}, "NaN"),
        ({f"{UP}.weight_shape": np.array([128, 63])}, "weight_shape"),
    ],
)
def test_a_damaged_module_fails(packed, source, changes, problem):
    edit_tensors(packed, changes)
    (found,) = Packing(packed, source).check_packed_modules().problems
    assert problem in found


def test_one_changed_bit_or_another_config_fails(packed, source):
    norm = tensors_of(packed)["model.norm.weight"].copy()
    norm.view(np.uint16)[-1] ^= 1
    edit_tensors(packed, {"model.norm.weight": norm})
    assert Packing(packed, source).check_other_tensors().problems == ("model.norm.weight differs from the source.",)
    edit_json(packed / "config.json", sliding_window=9)
    assert differing_settings(runners_for(Packing(packed, source))) == ["window"]
    with pytest.raises(SparkportError, match="neither an MLX nor"):
        Packing(source, source)


def test_columns_in_activation_order_take_their_own_groups(packed):
    before = open_checkpoint(packed).weight("layer1.up_proj.weight")
    stored = tensors_of(packed)
    swapped = {f"{UP}.{part}": stored[f"{UP}.{part}"][:, ::-1].copy() for part in ("weight_scale", "weight_zero_point")}
    edit_tensors(packed, swapped | {f"{UP}.weight_g_idx": np.int32([1, 0]).repeat(32)})
    np.testing.assert_array_equal(open_checkpoint(packed).weight("layer1.up_proj.weight"), before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q: four_bit(q).update(type="float"), "weights.type"),
        (lambda q: four_bit(q).update(strategy="block"), "strategy"),
        (lambda q: q.update(transform_config={"config_groups": {"R4": {}}}), "transform_config"),
        (lambda q: q.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (lambda q: q.update(ignore=["re:("]), "not a regular expression"),
        (lambda q: (q.clear(), q.update(bits=4, group_size=32, mode="mxfp4")), "Only affine MLX"),
    ],
)
def test_other_schemes_are_refused(packed, change, cause):
    redeclare(packed, change)
    with pytest.raises(SparkportError, match=cause):
        open_checkpoint(packed)


@pytest.mark.parametrize(
    ("declared", "problem"),
    [
        ({"bits": 8}, "stored as 4 bits in groups of 64 but declared as 8 bits"),
        ({UP: {"bits": 4, "group_size": 32}}, f"{UP}.scales"),
        ({UP: False}, "declared as floats"),
        ({"model.layers.0.self_attn.g_proj": True}, "stored as floats"),
    ],
)
def test_mlx_modules_that_differ_from_the_config_fail(source, tmp_path, declared, problem):
    pytest.importorskip("mlx_lm")
    write_mlx(source, tmp_path / "mlx")
    edit_json(tmp_path / "mlx/config.json", quantization={"bits": 4, "group_size": 64} | declared)
    assert problem in Packing(tmp_path / "mlx", source).check_packed_modules().problems[0]
