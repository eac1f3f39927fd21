"""The clients' configs in stock genai, driven through the Python client, against transformers and the bundle."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import sparkport
from sparkport.api import choices
from sparkport.export.genai.speculative import archive
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from tests.families import FAMILIES, HYBRIDS, write_model
from tests.packages import some_tokens

Client = pytest.importorskip("sparkport.clients.sparkport_client").Client

TOKENS, SYSTEM = some_tokens(96), "Be brief, and answer in the words that the user knows best."
SIZES = ("--context", 96, "--chunk", 16, "--draft", 8)


def build(make, source, *flags, system=None):
    """Return a package with contexts of 40 and 96, whose archive is too short to take everything back."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choices, "SHORTER_CONTEXTS", (40,))
        patch.setattr(archive, "REACH", 32)
        bundle = make("build", "--model", source, "--recipe", "fp32", *SIZES, *flags)
        return make("package", bundle, "--cpu", *(("--system", system) if system else ()))


@pytest.fixture(scope="module")
def package(make, checkpoint):
    return build(make, checkpoint, system=SYSTEM)


@pytest.fixture(scope="module")
def client(package):
    return Client(package)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return logits_of(checkpoint)


def logits_of(checkpoint):
    model = Reference(open_checkpoint(str(checkpoint)))
    return lambda tokens: model.head(model.hidden([tokens])[0])


def assert_greedy(client, reference, prompt, most):
    """Each token was chosen from transformers' logits, and is the best of them."""
    steps = client.steps(prompt, most, temperature=0, logits=1)
    said, rows = zip(*((tokens, client.generator.get_output("chosen_from")) for tokens in steps), strict=True)
    answer, rows = [token for tokens in said for token in tokens], np.concatenate(rows)
    np.testing.assert_allclose(rows, reference(prompt + answer[:-1])[len(prompt) - 1 :], atol=2e-3)
    assert answer == rows.argmax(1).tolist()
    return answer


turns = st.tuples(st.integers(0, 100), st.integers(1, 40), st.integers(1, 24))


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.lists(turns, min_size=3, max_size=5))
@example([(0, 45, 20), (100, 3, 3), (50, 2, 2), (100, 30, 2), (20, 3, 4)])
def test_any_history_of_turns_taken_back_gives_transformers_logits(client, reference, history):
    text = []
    for number, (kept, added, most) in enumerate(history):
        prompt = (text[:kept] + some_tokens(added + 1, number)[1:])[:95]
        text = prompt + assert_greedy(client, reference, prompt, most)


def test_a_draft_says_several_tokens_a_pass_through_both_contexts_to_the_end(client, reference):
    answer = assert_greedy(client, reference, TOKENS[:9], None)
    assert (len(answer), client.finish, client.context) == (87, "context", 96)
    assert client.passes < len(answer) - 10
    assert_greedy(client, reference, TOKENS[:5], 3)
    assert (client.context, client.finish) == (40, "max_tokens")


def test_regenerating_and_editing_run_only_what_changed_however_long_the_answer_was(client, reference):
    for prompt, reused in ((TOKENS[:50], None), (TOKENS[:50], 49), (TOKENS[:30] + TOKENS[60:80], 30)):
        assert_greedy(client, reference, prompt, 40)
        assert reused in (None, client.reused_tokens)


def test_a_stored_system_prompt_is_not_run(package, client, reference):
    system = {"role": "system", "content": SYSTEM}
    stored = json.loads((package / "sparkport_package.json").read_text())["opening_tokens"]
    assert_greedy(client, reference, TOKENS[5:70], 2)
    _, prompt = client.encode([system, {"role": "user", "content": "Hi"}], [], True)
    for asked, reused in ((prompt, stored), (prompt[: stored - 9] + TOKENS[1:20], stored - 9)):
        assert_greedy(client, reference, asked, 4)
        assert client.reused_tokens == reused > 16


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 6}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5}, {"min_p": 0.2}],
    ids=str,
)
def test_sampling_has_the_distribution_of_transformers_processors(client, reference, options):
    import torch
    import transformers as t

    prompt, options = [*TOKENS[:3], *reference(TOKENS[:3])[-1].argsort()[-2:].tolist()], {"temperature": 0.4} | options
    kinds = {"repetition_penalty": t.RepetitionPenaltyLogitsProcessor, "temperature": t.TemperatureLogitsWarper}
    kinds |= {"top_k": t.TopKLogitsWarper, "top_p": t.TopPLogitsWarper, "min_p": t.MinPLogitsWarper}
    scores = torch.tensor(reference(prompt)[-1:])
    for name in filter(options.__contains__, kinds):
        scores = kinds[name](options[name])(torch.tensor([prompt]), scores)
    chances, draws = scores.double().softmax(-1)[0].numpy(), 200
    options = {"top_k": 0, "top_p": 1} | options
    drawn = Counter(next(client.steps(prompt, 1, seed=seed, **options))[0] for seed in range(draws))
    assert all(chances[token] for token in drawn)
    groups, order = np.empty(len(chances), int), chances.argsort()[::-1]
    groups[order] = np.minimum(5 * (chances[order].cumsum() - chances[order]), 4)
    seen = np.bincount(groups, [drawn[token] for token in range(len(chances))])
    expected = draws * np.bincount(groups, chances)
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_a_draft_does_not_change_a_sampled_answer(client):
    def answer(**options):
        steps = list(client.steps(TOKENS[:20] * 2, 40, temperature=0.3, top_k=2, **options))
        return [token for tokens in steps for token in tokens], len(steps)

    (drafted, fewer), (plain, more) = answer(seed=1), answer(seed=1, depth=0)
    assert drafted == plain != answer(seed=2)[0] and fewer < more == 40


def test_penalties_and_biases_are_the_bundles(package, fp32_bundle):
    options = {
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "repetition_penalty": 1.1,
        "logit_bias": {7: 3, 9: 2.5},
    }
    with sparkport.load(package) as packaged, sparkport.load(fp32_bundle) as bundle:
        for model in (packaged, bundle):
            "".join(model.generate("one two", 24, chat=False, **options))
        assert packaged.last.tokens == bundle.last.tokens and 7 in bundle.last.tokens


def test_cancelling_ends_the_answer_and_spoils_nothing(client, reference):
    steps = client.steps(TOKENS[10:40], 50, temperature=0)
    next(steps), next(steps), client.cancel()
    assert list(steps) == [] and client.finish == "cancelled"
    assert_greedy(client, reference, TOKENS[10:45], 5)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("gemma4_e2b", ("--cache-layout", "roll"), marks=pytest.mark.slow),
        pytest.param("gemma4_e2b", ("--cache-layout", "roll", "--draft", 0), marks=pytest.mark.slow),
        *(pytest.param(family, (), marks=pytest.mark.slow) for family in FAMILIES),
    ],
)
def test_each_family_gives_transformers_logits(make, tmp_path, family, flags):
    source = write_model(tmp_path / "model", family)
    client, reference = Client(build(make, source, *flags)), logits_of(source)
    for prompt in (TOKENS[:30], TOKENS[:60], TOKENS[:50]):
        assert_greedy(client, reference, prompt, 20)
    assert client.reused_tokens == (32 if family in HYBRIDS else 49)  # the last chunk 16 or more before token 60


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_a_recurrent_state_is_drafted_in_chains_and_goes_back_to_its_snapshot(make, tmp_path, family):
    source = write_model(tmp_path / "model", family, tie_word_embeddings=True)  # so that its answers repeat themselves
    client, reference = Client(build(make, source, "--chunk", 40)), logits_of(source)
    answer = assert_greedy(client, reference, TOKENS[:60], 30)
    assert client.passes < len(answer)
    assert len(answer) > 8
    edited, longer = TOKENS[:45] + TOKENS[70:72], TOKENS[:60] + answer + TOKENS[1:3]
    for prompt, reused in (
        (longer, 59 + len(answer)),
        (TOKENS[:60], 40),
        (edited, 40),
        (TOKENS[:39] + TOKENS[50:60], 0),
    ):
        assert_greedy(client, reference, prompt, 4)
        assert client.reused_tokens == reused
