"""A host that was written for release 0.2.0 runs what the same command builds today."""

from pathlib import Path

import pytest

import sparkport
from tests.release.host import Host
from tests.release.surface import LITTLE_TEXT, SIZES
from tests.release.test_files import SAME_DB, snr_db, stored_logits

pytestmark = pytest.mark.parametrize("release", ["v2"])


@pytest.mark.parametrize("recipe", ["w8a16", "w4a16"])
def test_the_host_gives_a_released_bundles_stored_logits(frozen, recipe):
    for graph in ("prefill", "decode"):
        tokens, expected = stored_logits(f"{recipe}_{graph}")
        assert snr_db(expected, Host(Path(recipe)).logits(tokens, graph)) > SAME_DB[recipe]


@pytest.mark.parametrize(("recipe", "layout"), [("w8a16", "roll"), ("w4a16", "ring")])
def test_the_host_gives_a_new_bundles_logits(run, recipe, layout):
    flags = f"--recipe {recipe} --cache-layout {layout} {SIZES} {LITTLE_TEXT}"
    assert run(f"build --model outliers {flags} --out new").status == 0
    tokens, _ = stored_logits("fp32_prefill")
    with sparkport.load("new") as model:
        for graph in ("prefill", "decode"):
            expected = model.logits(tokens, prefill=graph == "prefill")
            assert snr_db(expected, Host(Path("new")).logits(tokens, graph)) > SAME_DB[recipe]
