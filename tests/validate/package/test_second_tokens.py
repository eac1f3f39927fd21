"""What would clip after the first token is an error in a package, and never a wrong answer."""

import pytest
from safetensors.numpy import load_file, save_file

import sparkport
from sparkport import api
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.opening import Opener
from sparkport.validate.package import second_tokens
from tests.conftest import SMALL
from tests.packages import forced, record
from tests.tiny import write_checkpoint

LOUD, QUIET = (310, 319), 318  # no text has these


@pytest.fixture(scope="module")
def bundle(make, tmp_path_factory):
    shape = {"num_hidden_layers": 2, "tie_word_embeddings": False, "vocab_size": 320}
    source = write_checkpoint(tmp_path_factory.mktemp("loud"), "llama", **shape)
    tensors = load_file(source / "model.safetensors")
    tensors["model.embed_tokens.weight"][list(LOUD)] *= 30
    save_file(tensors, source / "model.safetensors")
    return make("build", "--model", source, "--quick", "--calibration-tokens", 512, *SMALL)


def test_genai_refuses_just_the_tokens_that_clip(make, bundle):
    package = make("package", bundle, "--cpu")
    assert record(package)["second_tokens"] == {"tried": 320, "clipping": list(LOUD), "only": None}
    for prompts in ([(0, 3)], [(0, 1), (1, 3)]):
        with pytest.raises(RuntimeError, match="may clip"):
            forced(package, [0, LOUD[0], 5], prompts)
    assert (
        forced(package, [0, QUIET, 5], [(0, 3)])[2].argmax() == sparkport.load(bundle).logits([0, QUIET, 5])[2].argmax()
    )


@pytest.mark.parametrize(("tried", "refused"), [(315, True), (305, False)])
def test_untried_tokens_are_refused_once_an_ordinary_one_clips(bundle, tmp_path, monkeypatch, tried, refused):
    monkeypatch.setattr(second_tokens, "_WORK", 0)
    monkeypatch.setattr(second_tokens, "_FEWEST_TOKENS", tried)
    seconds = api.package(bundle, cpu=True, out=tmp_path / "out").second_tokens
    assert seconds.allows(QUIET) != refused and seconds.allows(*Bundle(bundle).tokenizer.encode("\n"))
    if refused:
        with pytest.raises(RuntimeError, match="may clip"):
            forced(tmp_path / "out", [0, LOUD[1]], [(0, 2)])


def test_a_cut_bundle_refuses_them_too(make, bundle, emulator):
    opener = Opener(Bundle(make("package", bundle, "--format", "bundle", "--soc", "8elite")))
    assert opener([0, QUIET, LOUD[0]]).tokens == 1
    with pytest.raises(sparkport.SparkportError, match="may clip"):
        opener([0, LOUD[0]])
