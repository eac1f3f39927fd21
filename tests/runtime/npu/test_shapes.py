"""QNN computes what the CPU does, over families, heads, head sizes, tokens, contexts, layouts, recipes and chips.

`SPARKPORT_SHAPES=300 pytest -m slow` of this file draws more. Run that for a new QNN, or a new form of graph.
"""

import os

import pytest

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.npu.chips import find_chip
from tests.families import write_model
from tests.runtime.npu.shapes import compare, draw, draw_hybrid
from tests.tiny import write_checkpoint

QUICK = (33, 50, 132)  # each once found a fault
SEEDS = sorted({*QUICK, *range(int(os.environ.get("SPARKPORT_SHAPES", 40)))})


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed not in QUICK)) for seed in SEEDS])
def test_a_drawn_shape(tmp_path, emulator, seed):
    try:
        rows = compare(tmp_path, *draw(seed))
    except SparkportError as refusal:
        pytest.skip(str(refusal)) if "rotary embedding" in str(refusal) else pytest.fail(str(refusal))
    assert len(rows) >= 6 and all(row.passed for row in rows), (draw(seed), rows)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(SEEDS) // 4))
def test_a_drawn_recurrent_layer(tmp_path, emulator, seed):
    rows = compare(tmp_path, *draw_hybrid(seed))
    assert len(rows) >= 6 and all(row.passed for row in rows), (draw_hybrid(seed), rows)


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [16, 24])
def test_norms_of_a_few_heads_of_q_k_and_v(tmp_path, emulator, chunk):
    config = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    build = {"context": 40, "chunk": chunk, "draft": 0, "quick": True, "calibration_tokens": 256}
    assert [row.passed for row in compare(tmp_path, "gemma4", config, build, find_chip("8elite"))] == [True] * 4


@pytest.mark.parametrize(("family", "recipe"), [("granitemoe", "w8a16"), ("granite", "fp16")])
def test_what_needs_float_arithmetic_is_refused_at_once_on_a_chip_without_it(cli, tmp_path, family, recipe):
    flags = "--recipe", recipe, "--soc", "8sgen3", "--out", tmp_path / "bundle"
    assert cli("build", "--model", write_model(tmp_path / "model", family), *flags).refused("no float arithmetic")


def test_a_narrow_rotary_embedding_on_three_heads_is_refused(cli, tmp_path):
    source = write_checkpoint(tmp_path / "model", num_attention_heads=6, num_key_value_heads=3)
    assert cli("build", "--model", source, "--soc", "8elite", "--out", tmp_path / "b").refused("8 channels on 3 heads")
