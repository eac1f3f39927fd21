"""Qwen3.5 and LFM2 in the forms that other tools save them in. test_llama_cpp.py has their GGUF files."""

import json
import shutil

import numpy as np
import pytest

import sparkport
from sparkport import api
from tests.export.test_families import plain_logits
from tests.families import HYBRIDS, write_model
from tests.models.editing import IDS, edit_tensors, snr, tensors_of
from tests.models.test_adapter import train
from tests.models.writers import write_compressed, write_mlx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

INT4 = [(["Linear"], {"num_bits": 4, "strategy": "group", "group_size": 32}, "pack-quantized")]


def built_logits(tmp_path, **source):
    made = api.build(recipe="fp32", context=64, chunk=32, draft=0, out=tmp_path / "bundle", **source)
    with sparkport.load(made.bundle) as model:
        return model.logits(IDS)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, family):
    expected = train(base := write_model(tmp_path / "base", family), tmp_path / "lora")
    assert snr(expected, built_logits(tmp_path, model=base, adapter=tmp_path / "lora")) > 90


@pytest.mark.parametrize("family", HYBRIDS)
def test_packed_int4_is_its_decoded_weights(tmp_path, family):
    source = write_model(tmp_path / "source", family, dtype="float32")
    decoded = write_compressed(source, tmp_path / "int4", INT4, ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]"])
    edit_tensors(plain := shutil.copytree(source, tmp_path / "plain"), {n: decoded[n] for n in tensors_of(source)})
    assert snr(plain_logits(plain, IDS), built_logits(tmp_path, model=tmp_path / "int4")) > 90


@pytest.mark.parametrize("family", ["qwen3_5_multimodal", "lfm2"])
def test_mlx_is_what_mlx_computes(tmp_path, family):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.utils import load_model

    published = {"block_dim": 64, "block_ff_dim": 128} if family == "lfm2" else {"full_attention_interval": 3}
    source = write_model(tmp_path / "source", family, dtype="float32", **published)
    edit_config(source, published)
    write_mlx(source, tmp_path / "mlx", q_group_size=32)
    expected = np.array(load_model(tmp_path / "mlx")[0](mx.array([IDS])))[0]
    assert snr(expected, built_logits(tmp_path, model=tmp_path / "mlx")) > 70


def edit_config(folder, keys):
    """mlx-lm needs keys of the published configs that transformers does not save."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(keys)
    (folder / "config.json").write_text(json.dumps(config))
