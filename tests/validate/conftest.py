import pytest

from sparkport.api import gating
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.result import write_result
from tests.tiny import write_checkpoint
from tests.validate.faults import copy


@pytest.fixture(scope="session")
def short_checkpoint(tmp_path_factory):
    """A sliding layer and a full one: the least in which a fault can be in the wrong layer."""
    kinds = ["sliding_attention", "full_attention"]
    return write_checkpoint(tmp_path_factory.mktemp("source") / "short", num_hidden_layers=2, layer_types=kinds)


@pytest.fixture(scope="session")
def build_short(make, short_checkpoint):
    shape = ("--context", 48, "--chunk", 16, "--draft", 0)
    quick = ("--quick", "--calibration-tokens", 256)

    def build(*flags, recipe="w8a16"):
        calibration = () if recipe in ("fp32", "fp16") else quick
        return make("build", "--model", short_checkpoint, "--recipe", recipe, *shape, *calibration, *flags)

    return build


@pytest.fixture(scope="session")
def short_bundle(build_short):
    return build_short()


@pytest.fixture(scope="session")
def clipped_bundle(build_short, tmp_path_factory):
    recipe = tmp_path_factory.mktemp("recipe") / "clipped.toml"
    recipe.write_text('base = "w8a16"\n[[override]]\nstages = "layer1.attn_residual"\nheadroom = 0.02\n')
    return build_short(recipe=recipe)


@pytest.fixture(scope="session")
def passed_bundle(w8_bundle, tmp_path_factory):
    """The model is random and answers no chat case, so its verdict is that of a gate without them."""
    folder = copy(w8_bundle, tmp_path_factory.mktemp("passed"))
    write_result(folder / "validation.json", gating._gate_unrecorded(Bundle(folder)))
    return folder


@pytest.fixture(scope="session")
def cpu_package(make, passed_bundle):
    return make("package", passed_bundle, "--cpu")
