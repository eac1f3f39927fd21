"""A 4-bit `down_proj` that is read in bands is still the one matrix, for every tool."""

import pytest

import sparkport
from sparkport import api
from sparkport.export import mlp
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.validate.gate.checks.weights import check_quantised_weights
from sparkport.validate.metrics import snr_db
from tests.packages import forced, some_tokens
from tests.tiny import write_checkpoint

TOKENS = some_tokens(20)
SETTINGS = {"recipe": "w4a16", "context": 32, "chunk": 16, "draft": 0, "quick": True, "calibration_tokens": 512}


@pytest.fixture(scope="module", autouse=True)
def _narrow_ones_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlp, "_BANDED_WIDTH", 256)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("wide"), "llama", num_hidden_layers=1, intermediate_size=256)


@pytest.fixture(scope="module")
def banded(source, tmp_path_factory):
    bundle = Bundle(api.build(model=source, out=tmp_path_factory.mktemp("banded") / "b", **SETTINGS).bundle)
    assert b"down_proj.weight#3of4" in bundle.graph(bundle.manifest.slices[0], bundle.keys["decode"]).path.read_bytes()
    return bundle.folder


def logits(bundle, **options):
    with sparkport.load(bundle, **options) as model:
        return model.logits(TOKENS)


def test_bands_give_the_whole_matrixs_logits(source, banded, tmp_path, monkeypatch):
    monkeypatch.setattr(mlp, "_BANDED_WIDTH", 8192)
    assert snr_db(logits(api.build(model=source, out=tmp_path / "b", **SETTINGS).bundle), logits(banded)) > 60


def test_the_emulator_agrees(banded, emulator):
    assert snr_db(logits(banded), logits(banded, backend="qnn")) > 25


def test_the_gate_and_bisect_see_one_matrix(banded):
    assert check_quantised_weights(Bundle(banded)).passed
    assert api.bisect(banded).fault is None


def test_a_package_has_them(make, banded):
    assert snr_db(logits(banded)[-1], forced(make("package", banded, "--cpu"), TOKENS, [(0, 20)])[19]) > 40
