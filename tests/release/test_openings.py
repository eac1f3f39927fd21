"""A released bundle runs in float what would clip after its first token, and its package refuses that."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import sparkport
from sparkport import api
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.errors import DamagedBundle
from sparkport.runtime.legacy import second_tokens
from sparkport.runtime.legacy.opening import Opener
from tests.packages import forced, record
from tests.validate.faults import reseal

pytestmark = pytest.mark.parametrize("release", ["v2"])

LOUD, QUIET = (130, 250), 249  # bytes that no text has


@pytest.fixture
def bundle(frozen):
    table = np.memmap("w8a16/embedding.bin", ml_dtypes.bfloat16, shape=(300, 32))
    table[list(LOUD)] *= 30
    table.flush()
    return reseal(Path("w8a16"))


def test_a_token_that_would_clip_at_the_start_stays_in_float(bundle):
    for tokens, opening in (([0, LOUD[0], 5, 6], 2), ([*[LOUD[0]] * 3, 6], 3), ([0, 5, 6], 1)):
        assert Opener(Bundle(bundle))(tokens).tokens == opening


def test_genai_refuses_just_the_tokens_that_clip(make, bundle):
    package = make("package", bundle, "--cpu")
    assert record(package)["second_tokens"] == {"tried": 300, "clipping": list(LOUD), "only": None}
    for prompts in ([(0, 3)], [(0, 1), (1, 3)]):
        with pytest.raises(RuntimeError, match="may clip"):
            forced(package, [0, LOUD[0], 5], prompts)
    with pytest.raises(RuntimeError, match="must start with token 0"):
        forced(package, [7, 5], [(0, 2)])
    expected = sparkport.load(bundle).logits([0, QUIET, 5])[2]
    assert forced(package, [0, QUIET, 5], [(0, 3)])[2].argmax() == expected.argmax()


@pytest.mark.parametrize(("tried", "refused"), [(230, True), (20, False)])
def test_untried_tokens_are_refused_once_an_ordinary_one_clips(bundle, tmp_path, monkeypatch, tried, refused):
    monkeypatch.setattr(second_tokens, "_WORK", 0)
    monkeypatch.setattr(second_tokens, "_FEWEST_TOKENS", tried)
    seconds = api.package(bundle, cpu=True, out=tmp_path / "out").second_tokens
    assert (sum(map(seconds.allows, range(300))) < tried) == refused
    assert seconds.allows(*Bundle(bundle).tokenizer.encode("\n"))
    if refused:
        with pytest.raises(RuntimeError, match="may clip"):
            forced(tmp_path / "out", [0, LOUD[1]], [(0, 2)])


def test_a_cut_bundle_refuses_them_too(make, bundle, emulator):
    opener = Opener(Bundle(make("package", bundle, "--format", "bundle", "--soc", "8elite")))
    assert opener([0, QUIET, LOUD[0]]).tokens == 1
    with pytest.raises(sparkport.SparkportError, match="may clip"):
        opener([0, LOUD[0]])


def test_damaged_anchors_are_named(frozen):
    Path("outliers-w4a16/anchors.safetensors").write_bytes(b"no tensors")
    with pytest.raises(DamagedBundle, match="anchors"):
        sparkport.load(reseal(Path("outliers-w4a16"))).logits([290])
