"""A package in stock genai, against transformers and against the bundle."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkport
from sparkport.api import choices
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.validate.metrics import snr_db
from tests.conftest import SMALL
from tests.families import FAMILIES, write_model
from tests.outliers import plant_uneven_gains
from tests.packages import bundle_two_turns, forced, new_generator, og, some_tokens, two_turns
from tests.tiny import write_checkpoint

TOKENS = some_tokens(48)
# The first token alone, a prompt longer than a chunk and a window, and one that ends a chunk exactly.
PROMPTS = [(0, 1), (3, 22), (27, 43)]


def reference_logits(checkpoint, tokens):
    reference = Reference(open_checkpoint(str(checkpoint)))
    return reference.head(reference.hidden([tokens])[0])


def assert_close(logits, right, tolerance):
    np.testing.assert_allclose(np.stack(list(logits.values())), right[list(logits)], atol=tolerance)


@pytest.fixture(scope="module")
def fp32_package(make, fp32_bundle):
    return make("package", fp32_bundle, "--cpu")


@pytest.fixture(scope="module")
def w8_package(make, w8_bundle):
    return make("package", w8_bundle, "--cpu")


@pytest.fixture(scope="module")
def right(checkpoint):
    return reference_logits(checkpoint, TOKENS)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 47), max_size=5, unique=True))
def test_any_cut_into_prompts_and_tokens_gives_transformers_logits(fp32_package, right, cuts):
    edges = [0, *sorted(cuts), 48]
    assert_close(forced(fp32_package, TOKENS, list(zip(edges[::2], edges[1::2], strict=False))), right, 2e-3)


@pytest.mark.parametrize(
    ("command", "tolerance"),
    [
        (("build", "--recipe", "fp32", "--cache-layout", "roll", *SMALL), 2e-3),
        (("build", "--recipe", "fp16", *SMALL), 0.1),
    ],
    ids=["roll", "fp16"],
)
def test_float_bundles_give_transformers_logits(make, checkpoint, right, command, tolerance):
    package = make("package", make(*command, "--model", checkpoint), "--cpu")
    assert_close(forced(package, TOKENS, PROMPTS), right, tolerance)


@pytest.mark.parametrize("layout", ["ring", "roll"])
def test_a_window_wider_than_the_context_and_no_full_layer(make, tmp_path, layout):
    source = write_checkpoint(tmp_path, num_hidden_layers=1, sliding_window=64)
    bundle = make("build", "--model", source, "--recipe", "fp32", "--cache-layout", layout, *SMALL)
    assert_close(forced(make("package", bundle, "--cpu"), TOKENS, PROMPTS), reference_logits(source, TOKENS), 2e-3)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gemma4_e2b", "roll"), *(pytest.param(family, "ring", marks=pytest.mark.slow) for family in FAMILIES)],
)
def test_each_family_gives_transformers_logits(make, tmp_path, family, layout):
    source = write_model(tmp_path / "model", family)
    bundle = make("build", "--model", source, "--recipe", "fp32", "--cache-layout", layout, *SMALL[:4], "--draft", 0)
    assert_close(forced(make("package", bundle, "--cpu"), TOKENS, PROMPTS), reference_logits(source, TOKENS), 2e-3)


@pytest.mark.slow
def test_quantised_side_inputs_and_shared_keys_are_the_bundles(make, tmp_path):
    bundle = make(
        "build", "--model", write_model(tmp_path / "model", "gemma4_e2b"), "--calibration-tokens", 256, *SMALL
    )
    for flags in ((), ("--embedding-bits", 8)):
        logits = forced(make("package", bundle, "--cpu", *flags), TOKENS, PROMPTS)
        cut = make("package", bundle, "--cpu", "--format", "bundle", *flags)
        assert_close(logits, sparkport.load(cut).logits(TOKENS), 0.1)


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_4_bit_head_is_scored_again_as_the_bundle_does_it(make, tmp_path, tied):
    source = write_checkpoint(tmp_path, num_hidden_layers=1, tie_word_embeddings=tied)
    flags = ("--recipe", "w4a16-fast", "--kv-bits", 16, "--calibration-tokens", 256, *SMALL[:4], "--draft", 0)
    bundle = make("build", "--model", source, *flags)
    for bits in ((), ("--embedding-bits", 8)):
        right = sparkport.load(make("package", bundle, "--cpu", "--format", "bundle", *bits)).logits(TOKENS)
        for position, row in forced(make("package", bundle, "--cpu", *bits), TOKENS, PROMPTS).items():
            best = np.argsort(right[position])[-16:]
            np.testing.assert_allclose(row[best], right[position, best], atol=0.02)


def test_sorted_channels_are_put_in_order_and_back(make, tmp_path):
    """Back, because the host scores a 4-bit head's candidates again in the checkpoint's basis."""
    source = plant_uneven_gains(write_checkpoint(tmp_path, "llama", num_hidden_layers=1, hidden_size=128))
    flags = ("--recipe", "w4a16-fast", "--kv-bits", 16, "--calibration-tokens", 256, *SMALL[:4], "--draft", 0)
    bundle = make("build", "--model", source, *flags)
    assert "order" in json.loads((bundle / "manifest.json").read_text())["slices"][0]["bases"]["embedding"]
    exact, right = reference_logits(source, TOKENS), sparkport.load(bundle).logits(TOKENS)
    assert snr_db(exact, right) > 10
    for position, row in forced(make("package", bundle, "--cpu"), TOKENS, PROMPTS).items():
        best = np.argsort(right[position])[-16:]
        np.testing.assert_allclose(row[best], right[position, best], atol=0.02)


def test_a_shorter_context_of_the_bundles_can_be_chosen(make, checkpoint, right, monkeypatch):
    monkeypatch.setattr(choices, "SHORTER_CONTEXTS", (24,))
    package = make(
        "package", make("build", "--model", checkpoint, "--recipe", "fp32", *SMALL), "--cpu", "--context", 24
    )
    assert_close(forced(package, TOKENS[:24], PROMPTS[:2]), right, 2e-3)
    with pytest.raises(RuntimeError, match="context of 24 tokens is full"):
        forced(package, TOKENS[:25], PROMPTS[:2])


@pytest.mark.parametrize("name", ["w8_bundle", "w4_bundle"])
def test_two_greedy_turns_are_the_bundles(make, request, name):
    bundle, turns = request.getfixturevalue(name), (TOKENS[:19], TOKENS[19:24], 10)
    assert two_turns(make("package", bundle, "--cpu"), *turns)[0] == bundle_two_turns(bundle, *turns)


def test_quantised_logits_are_the_bundles_from_the_first_token_to_the_last(w8_package, w8_bundle):
    assert_close(forced(w8_package, TOKENS, PROMPTS), sparkport.load(w8_bundle).logits(TOKENS), 0.02)


@pytest.mark.parametrize(
    "flags", [("--kv-bits", 8), pytest.param(("--recipe", "w4a16", "--kv-bits", 16), marks=pytest.mark.slow)]
)
def test_a_rolled_window_and_the_other_cache_width(make, checkpoint, flags):
    quick = ("--calibration-tokens", 256, "--cache-layout", "roll")
    bundle = make("build", "--model", checkpoint, *quick, *flags, *SMALL)
    assert_close(forced(make("package", bundle, "--cpu"), TOKENS, PROMPTS), sparkport.load(bundle).logits(TOKENS), 0.2)


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        ([[*TOKENS, 5]], "context of 48 tokens is full"),
        ([TOKENS[:40], TOKENS[1:10]], "context of 48 tokens is full"),
        ([[0, -4]], "token id"),
        ([[0, 301]], "token id"),
    ],
)
def test_what_it_cannot_do_is_an_error_that_stays(w8_package, prompts, words):
    generator = new_generator(og.Model(str(w8_package)))
    for prompt in prompts[:-1]:
        generator.append_tokens(prompt)
    for prompt in (prompts[-1], [0] * 32):
        with pytest.raises(RuntimeError, match=words):
            generator.append_tokens(prompt)


def test_genais_own_sequence_with_its_padding_can_be_fed_again(fp32_package, right):
    first, second = (new_generator(og.Model(str(fp32_package))) for _ in range(2))
    for prompt in (TOKENS[:5], TOKENS[5:25]):
        first.append_tokens(prompt)
    assert len(first.get_sequence(0)) == 48
    second.append_tokens(first.get_sequence(0))
    np.testing.assert_allclose(second.get_logits().ravel(), right[24], atol=2e-3)


def test_genai_splits_digits_as_the_source_does(make, tmp_path):
    from tokenizers import Tokenizer, pre_tokenizers

    source = write_checkpoint(tmp_path, num_hidden_layers=1)
    content = json.loads((source / "tokenizer.json").read_text())
    for old, pair in (("th", ["1", "2"]), ("he", ["Ġ", "Ġ"])):
        content["model"]["vocab"]["".join(pair)] = content["model"]["vocab"].pop(old)
        content["model"]["merges"][content["model"]["merges"].index(list(old))] = pair
    tokenizer = Tokenizer.from_str(json.dumps(content))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save(str(source / "tokenizer.json"))
    package, text = (
        make("package", make("build", "--model", source, "--recipe", "fp32", *SMALL), "--cpu"),
        "in  12 it's  on",
    )
    assert og.Tokenizer(og.Model(str(package))).encode(text).tolist() == tokenizer.encode(text).ids
    assert Tokenizer.from_file(str(package / "tokenizer.json")).encode(text).ids == tokenizer.encode(text).ids
