import random

import pytest

from sparkport.calibration.data.corpus import BUILT_IN
from sparkport.calibration.recipe import FITTED, Recipe
from sparkport.models.source import open_checkpoint
from tests.bundles import manifest
from tests.conftest import SMALL
from tests.tiny import write_checkpoint


@pytest.fixture
def build(cli, checkpoint, tmp_path):
    def build(recipe, *flags, encoding="utf-8"):
        (tmp_path / "recipe.toml").write_text(recipe, encoding, newline="\r\n")
        flags = "--recipe", tmp_path / "recipe.toml", "--quick", *SMALL, "--out", tmp_path / "b", "--json", *flags
        return cli("build", "--model", checkpoint, *flags)

    return build


def bits(bundle):
    return {name: f["bits"] for part in manifest(bundle)["slices"] for name, f in part["quantised_weights"].items()}


def test_overrides_apply_by_pattern_and_the_last_one_wins(cli, build, tmp_path):
    recipe = """
        version = 1
        base = "w4a16"
        kv_bits = 16
        methods = { smooth = false }
        override = [
            { stages = "*.down_proj", bits = 8 },
            { stages = "layer2.*", bits = 4 },
            { stages = "layer1.hidden", headroom = 0.3 },
        ]
    """
    result = build(recipe, encoding="utf-16").json
    assert result["kv_bits"] == 16 and "smooth" not in result["methods"]
    found = bits(tmp_path / "b")
    assert [found[f"layer{i}.down_proj.weight"] for i in range(4)] == [8, 8, 4, 8] and found["head.0.weight"] == 8
    assert next(iter(cli("eval", tmp_path / "b", "--json").json["clipped_stages"])) == "layer1.hidden"


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("base = w4", "not valid TOML"),
        ("", "empty"),
        ('base = "w2a16"', "base"),
        ("kvbits = 8", "kvbits"),
        ("version = 2\nnovel = 1", "Upgrade"),
        ("methods = { magic = true }", "magic"),
        ('override = [{ stages = "*.dwon_proj", bits = 8 }]', "matches no matrix"),
        ('override = [{ stages = "layer9.*", headroom = 3 }]', "matches no stage"),
        ('override = [{ stages = "*.down_proj" }]', "neither bits nor headroom"),
        ('base = "fp16"\nkv_bits = 8', "quantises nothing"),
    ],
)
def test_a_bad_recipe_is_refused(build, tmp_path, recipe, words):
    assert build(recipe).refused(words)
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.toml"]


def test_a_budget_raises_some_matrices_until_it_is_met(build, tmp_path):
    loose = build('base = "w4a16"', "--max-kl", 10).json
    assert loose["raised"] == []
    tight = build('base = "w4a16"', "--max-kl", loose["kl"] / 2).json
    assert tight["kl"] <= loose["kl"] / 2 and loose["bits_per_weight"] < tight["bits_per_weight"] < 8
    assert tight["raised"] and all(bits(tmp_path / "b")[f"{stage}.weight"] == 8 for stage in tight["raised"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "recipe.toml"]


def test_a_budget_out_of_reach_fails_and_writes_nothing(build, tmp_path):
    run = build('base = "w8a16"', "--max-kl", 1e-12)
    assert run.status == 1 and "every matrix at 8 bits" in run.err
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.toml"]


def test_a_budget_raises_a_4_bit_head_before_it_gives_up(cli, tmp_path):
    model = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)
    flags = "--recipe", "w4a16-fast", "--quick", "--calibration-tokens", 1024, "--context", 16, "--draft", 0
    run = cli("build", "--model", model, *flags, "--max-kl", 1e-12, "--out", tmp_path / "b")
    assert run.status == 1 and "with 7 matrices raised" in run.err  # the head, and the layer's seven but for v_proj


@pytest.mark.parametrize("stage", ["layer0.attn_probs", "mask_sw", "cos_*", "*.masked_scores"])
def test_headroom_on_a_fixed_range_is_refused(cli, checkpoint, tmp_path, stage):
    (tmp_path / "recipe.toml").write_text(f'[[override]]\nstages = "{stage}"\nheadroom = 4.0\n')
    run = cli("build", "--model", checkpoint, "--recipe", tmp_path / "recipe.toml", "--out", tmp_path / "b")
    assert run.refused(stage, "measured range") and not (tmp_path / "b").exists()


def test_a_small_model_takes_more_of_a_long_text_at_4_bits(cli, tmp_path):
    model = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)
    words = (BUILT_IN / "english.txt").read_text("utf-8").split()
    (tmp_path / "text.txt").write_text(" ".join(random.Random(0).choices(words, k=60_000)), "utf-8")
    flags = "--text", tmp_path / "text.txt", "--without", ",".join(FITTED), "--context", 256, "--draft", 0
    assert cli("build", "--model", model, "--recipe", "w4a16", *flags, "--out", tmp_path / "b").status == 0
    assert manifest(tmp_path / "b")["calibration"]["tokens"] == 49152

    small = open_checkpoint(model).spec
    large = small.replace(hidden=2048, mlp=8192, kinds=small.kinds * 32)
    assert 12288 < Recipe(base="w4a16").calibration_tokens(large) < 24576
    assert Recipe(base="w4a16").calibration_tokens(large.replace(hidden=4096)) == 12288
    assert Recipe(base="w4a16", tokens=4096).calibration_tokens(small) == 4096
    assert Recipe(base="w8a16").calibration_tokens(small) == 8192


@pytest.mark.parametrize(
    ("flags", "quick"),
    [(("--without", "gptq", "--calibration-tokens", 2048), False), (("--quick", "--calibration-tokens", 4096), True)],
)
def test_a_build_is_quick_only_if_that_was_asked_for(make, tmp_path, monkeypatch, flags, quick):
    monkeypatch.setattr("sparkport.calibration.draft_table._affordable", lambda _: 512)  # a toy would get no table
    made = manifest(make("build", "--model", write_checkpoint(tmp_path, "llama", num_hidden_layers=1), *flags, *SMALL))
    assert made["calibration"]["quick"] == quick and ("draft_table.safetensors" in made["files"]) != quick
