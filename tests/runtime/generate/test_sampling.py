import numpy as np
import pytest

from sparkport import SparkportError
from sparkport.runtime.generate.options import Options
from sparkport.runtime.generate.sampling import Sampler, Sampling, best

LOGITS = np.array([1.0, 2.6, 1.4, 1.9, -0.5, 0.2], np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 1.0, "top_k": 2},
        {"temperature": 1.0, "top_p": 0.8},
        {"temperature": 2.0, "min_p": 0.4},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_sampling_draws_from_transformers_distribution(options):
    import torch
    import transformers as hf

    warpers = {"temperature": hf.TemperatureLogitsWarper, "top_k": hf.TopKLogitsWarper}
    warpers |= {"top_p": hf.TopPLogitsWarper, "min_p": hf.MinPLogitsWarper}
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    expected, pick = scores.softmax(1)[0].numpy(), Sampler(Sampling(seed=1, **options))
    shares = np.bincount([pick(LOGITS) for _ in range(3000)], minlength=6) / 3000
    assert shares == pytest.approx(expected, abs=0.03) and np.array_equal(shares == 0, expected == 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.8}, [1, 3, 1, 1, 1]),
        ({"frequency_penalty": 0.8}, [1, 3, 1, 2, 3]),
        ({"logit_bias": {4: 4}}, [4] * 5),
        ({"temperature": 1e-320}, [1] * 5),
    ],
)
def test_openais_penalties_count_the_answer_and_not_the_prompt(options, expected):
    pick = Sampler(Sampling(**options), prompt=[1, 1, 3])
    assert [pick(LOGITS) for _ in expected] == expected


def test_best_is_the_start_of_a_full_sort():
    rng = np.random.default_rng(0)
    for size, count in [(5, 8), (300, 0), (300, 20), (5000, 8), (5000, 1000)]:
        logits = rng.integers(0, 900, size).astype(np.float32)
        assert best(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({"do_sample": True, "temperature": 0.7, "top_p": 0.8}, {}, (0.7, 50, 0.8)),
        ({"do_sample": True, "top_k": -1}, {"top_p": 0.5}, (1, -1, 0.5)),
        ({"do_sample": True, "temperature": 0.7}, {"temperature": 0}, (0, 50, 1)),
        ({"temperature": 0.7}, {}, (0, 0, 1)),
    ],
)
def test_the_generation_config_gives_defaults_only_when_asked(config, given, expected):
    options = Options.of(config, generation_config=True, **given)
    assert (options.temperature, options.top_k, options.top_p) == expected
    assert Options.of(config) == Options()


def test_a_generation_config_that_cannot_be_followed_is_not_passed_over(capsys):
    Options.of({"num_beams": 4, "typical_p": 1.0}, generation_config=True)
    assert "generation_config.json: num_beams." in capsys.readouterr().err
    with pytest.raises(SparkportError, match="Build it again"):
        Options.of(None, generation_config=True)


def test_a_seed_rarely_gives_another_token_for_slightly_other_logits():
    rng, changed = np.random.default_rng(0), 0
    picks = [Sampler(Sampling(temperature=1, top_p=0.95, seed=3)) for _ in range(2)]
    for logits in rng.normal(0, 2, (300, 5000)).astype(np.float32):
        changed += picks[0](logits) != picks[1](logits + rng.normal(0, 0.01, 5000).astype(np.float32))
    assert changed <= 6


def test_the_ends_of_the_ranges_sample():
    assert Sampler(Sampling(temperature=9, top_p=0))(LOGITS) == 1
    assert Sampler(Sampling(temperature=1e39))(np.array([-np.inf, 0], np.float32)) == 1
