from pathlib import Path

import pytest
from transformers import dynamic_module_utils

from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.errors import SparkportError
from tests.models.editing import IDS, snr
from tests.tiny import write_checkpoint

CODE = Path(__file__).with_name("old_style_spark.py").read_text()
AUTO_MAP = {"AutoConfig": "modeling_old.OldConfig", "AutoModelForCausalLM": "modeling_old.OldForCausalLM"}


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def write(code, **keys):
        folder = write_checkpoint(tmp_path / tmp_path.name, auto_map=AUTO_MAP, **keys)
        (folder / "modeling_old.py").write_text(code)
        return open_checkpoint(folder)

    return write


@pytest.mark.parametrize("tied", [True, False])
def test_code_for_transformers_4_gives_our_results(with_code, tied):
    checkpoint = with_code(CODE, tie_word_embeddings=tied)
    ours, theirs = Reference(checkpoint), Reference(open_checkpoint(checkpoint.source.replace(trust_remote_code=True)))
    assert snr(ours.logits(IDS), theirs.logits(IDS)) > 100
    assert theirs.generate(IDS[:4], 12, ()) == ours.generate(IDS[:4], 12, ())
    x = ours.hidden([IDS], 2)[0]
    assert snr(ours.layer(2, [x])[0].keys, theirs.layer(2, [x])[0].keys) > 100
    assert snr(ours.matmul_inputs(2, x)["o_proj"], theirs.matmul_inputs(2, x)["o_proj"]) > 100
    assert theirs.stages(2, x).keys() == ours.stages(2, x).keys()


def test_the_code_is_what_runs(with_code):
    checkpoint = with_code(CODE.replace("functional.gelu", "functional.relu"))
    theirs = Reference(open_checkpoint(checkpoint.source.replace(trust_remote_code=True)))
    assert snr(Reference(checkpoint).logits(IDS), theirs.logits(IDS)) < 30
    with pytest.raises(SparkportError, match="computes layer 0 differently"):
        theirs.stages(0, checkpoint.embed(IDS))


def test_the_code_never_runs_without_the_flag(with_code, tmp_path):
    mark = tmp_path / "ran"
    checkpoint = with_code(f"open({str(mark)!r}, 'w').close()\nraise RuntimeError('broken')")
    Reference(checkpoint).logits(checkpoint.tokenizer().encode("hello"))
    assert not mark.exists()
    with pytest.raises(SparkportError, match="RuntimeError: broken"):
        Reference(open_checkpoint(checkpoint.source.replace(trust_remote_code=True))).logits(IDS)
    assert mark.exists()


def test_a_failure_inside_a_layer_is_blamed_on_the_code(with_code):
    checkpoint = with_code(CODE.replace("nn.functional.gelu", "None"))
    with pytest.raises(SparkportError, match=r"modelling code.*TypeError"):
        Reference(open_checkpoint(checkpoint.source.replace(trust_remote_code=True))).logits(IDS)
