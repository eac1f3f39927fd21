"""Models with a recurrent state, against transformers. test_families.py has what they share with other families."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import sparkport
from sparkport import api
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.session import open_session
from sparkport.runtime.errors import SparkportError
from sparkport.validate.metrics import snr_db
from tests.export.test_families import plain_logits
from tests.families import write_model
from tests.outliers import plant_growing_rows
from tests.packages import some_tokens
from tests.talking import answerable_case
from tests.trained import train_qwen35
from tests.validate.faults import copy, edit_graphs, garble

TOKENS = some_tokens(120)
SHAPE = {"context": 128, "chunk": 72, "draft": 8}
both = pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])


def extreme_decays(model):
    """Each head forgets at its own rate, from a hundred thousandth a token to all at once."""
    for layer in model.model.layers:
        if mixer := getattr(layer, "linear_attn", None):
            mixer.dt_bias.copy_(torch.tensor([-12.0, -6.0, 0.0, 30.0]))


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        source = write_model(folder / "model", family, edit=extreme_decays, tie_word_embeddings=True)
        return source, api.build(model=source, recipe="fp32", out=folder / "bundle", **SHAPE).bundle

    return make


@both
def test_float_graphs_are_the_model_around_each_edge_and_on_one_token_repeated(floats, family):
    source, bundle = floats(family)
    with sparkport.load(bundle) as model:
        for tokens in (TOKENS, [7] * 120):
            expected = plain_logits(source, tokens)
            for length in (2, 8, 9, 31, 32, 33, 63, 64, 65, 71, 72, 73, 120):
                assert min(map(snr_db, expected, model.logits(tokens[:length]))) >= 90, length
            assert min(map(snr_db, expected, model.logits(tokens[:70], prefill=False))) >= 90


@both
def test_speculation_and_rewinding_give_transformers_greedy_tokens(floats, family):
    source, bundle = floats(family)
    with sparkport.load(bundle) as model:
        for prompt in (TOKENS[:40], TOKENS[:40], TOKENS[:25] + TOKENS[50:60]):
            drafted = list(model.generate_tokens(prompt, 45))
            assert drafted == plain_logits(source, prompt + drafted)[len(prompt) - 1 : -1].argmax(1).tolist()
            assert drafted == list(model.generate_tokens(prompt, 45, speculate=False))
        chat = [{"role": "user", "content": "Say something, and then say it again."}]
        plain, drafted = ("".join(model.generate(chat, 20, speculate=on)) for on in (False, True))
        assert plain == drafted and model.last.reused_tokens > 10


@both
def test_guesses_that_are_refused_leave_no_trace(floats, family):
    source, bundle = floats(family)[0], Bundle(floats(family)[1])
    expected, at, rng = plain_logits(source, TOKENS), 0, np.random.default_rng(0)
    with CpuBackend() as cpu:
        session = open_session(bundle, cpu.engine(bundle))
        while at < 110:
            right = int(rng.integers(1, 9))
            session.check(TOKENS[at : at + right] + [5] * (8 - right), range(-1, 7))
            assert min(snr_db(expected[at + row], session.row(row)) for row in range(right)) >= 90
            session.accept(range(right))
            at += right


@pytest.mark.parametrize(
    ("family", "ports", "stage"),
    [("qwen3_5", "pending_update", "delta_update"), ("qwen3_5", "conv_state", "conv"), ("lfm2", "conv_state", "conv")],
)
def test_bisect_names_the_stage_that_misreads_a_state(floats, tmp_path, family, ports, stage):
    bundle = floats(family)[1]
    broken = edit_graphs(copy(bundle, tmp_path), garble(f"{ports}_1"), ["decode"])
    assert api.bisect(broken, tokens=12).first_bad_stage == f"layer1.{stage}"


@both
def test_a_slice_is_captured_calibrated_and_verified(floats, tmp_path, family):
    flags = {"model": floats(family)[0], "layers": "1:3", "context": 16}
    exported = api.export(lm_head=False, out=tmp_path / "float", **flags).bundle
    acts = api.capture(out=tmp_path / "acts.npz", **flags).file
    made = api.calibrate(exported, acts=acts, out=tmp_path / "rounded")
    assert api.verify(exported, min_snr=90, out=tmp_path / "a.json").failure is None
    assert api.verify(made.bundle, min_snr=15, out=tmp_path / "b.json").failure is None


def test_the_methods_of_four_bits_take_gradients_through_the_recurrence(tmp_path):
    source = write_model(tmp_path / "model", "qwen3_5", num_hidden_layers=1, layer_types=["linear_attention"])
    flags = {"model": source, "recipe": "w4a16", "context": 32, "chunk": 16, "draft": 0, "calibration_tokens": 2048}
    full, plain = (api.build(quick=quick, out=tmp_path / str(quick), **flags).bundle for quick in (False, True))
    assert "weigh_outputs" in Bundle(full).manifest.settings.methods
    assert api.evaluate(full, window_tokens=32).kl < api.evaluate(plain, window_tokens=32).kl


def test_what_cannot_hold_the_state_is_refused_before_the_weights_are_read(floats, tmp_path):
    source = write_model(tmp_path / "model", "qwen3_5", edit=lambda m: [p.fill_(np.nan) for p in m.parameters()])
    for soc, cause in (("8gen1", "less exactly"), ("888", "has none")):
        with pytest.raises(SparkportError, match=f"recurrent state.*{cause}"):
            api.build(model=source, soc=soc, out=tmp_path / "bundle")
    with pytest.raises(SparkportError, match="cannot store a system prompt"):
        api.package(floats("lfm2")[1], cpu=True, system="Be brief.", out=tmp_path / "package")


@pytest.mark.slow
def test_huge_rows_cost_little_beside_extreme_decays_at_w8a16(emulator, tmp_path):
    """Random weights with fast decays magnify any rounding, so the measure is the same model without huge rows."""
    figures = {}
    for name, plant in (("plain", Path), ("huge", plant_growing_rows)):
        source = plant(write_model(tmp_path / name, "qwen3_5", edit=extreme_decays))
        bundle = api.build(model=source, calibration_tokens=2048, out=tmp_path / f"{name}.w8", **SHAPE).bundle
        for backend in ("cpu", "qnn") if name == "huge" else ("cpu",):
            with sparkport.load(bundle, backend) as model:
                prompts = [0, *TOKENS[:79]], [0] + [7] * 79
                figures[name, backend] = np.array([snr_db(plain_logits(source, x), model.logits(x)) for x in prompts])
    print("FIGURE dB from fp32, on text and on one token repeated:", figures)
    assert all(figures["huge", "cpu"] >= figures["plain", "cpu"] - 6)
    assert all(figures["huge", "qnn"] >= figures["huge", "cpu"] - 3)


@pytest.mark.slow
def test_the_trained_model_passes_the_gate_as_a_bundle_and_as_a_package(emulator, tmp_path):
    source = train_qwen35(tmp_path / "model")
    cases = answerable_case(source, tmp_path / "cases.json")
    for recipe in ("w4a16", "w8a16"):
        bundle = api.build(model=source, recipe=recipe, context=256, out=tmp_path / recipe).bundle
        for backend in ("qnn", "cpu"):
            result = api.gate(bundle, backend=backend, cases=cases, windows=2 if backend == "qnn" else None)
            print(f"FIGURE {recipe} on {backend}: KL {result.evaluation.kl:.5f}, top-1 {result.evaluation.top1:.3f}")
            assert [check.detail for check in result.checks if not check.passed] == []
    package = api.package(bundle, soc="8elite", out=tmp_path / "package").package
    assert [check.detail for check in api.gate(package, backend="qnn").checks if not check.passed] == []


@pytest.mark.slow
def test_a_decay_of_one_in_ten_thousand_does_not_drift_in_2000_steps_on_the_emulator(emulator, tmp_path):
    def plant(model):
        """The weights are exact in 8 bits, and the stream is little but what the layer reads from its state."""
        mixer, table = model.model.layers[0].linear_attn, model.model.embed_tokens.weight
        table.mul_(0.01)[:, 0] = 0.003
        mixer.in_proj_a.weight.mul_(0.01)
        mixer.in_proj_b.weight.mul_(0.1)[2:, 0] = -4.6  # two heads learn at a rate of 0.01, and so forget least
        mixer.A_log.zero_()
        mixer.dt_bias.fill_(np.log(np.expm1(-np.log(0.9999))))
        for name, tensor in model.named_parameters():
            if name.endswith(("layernorm.weight", "model.norm.weight")):
                tensor.zero_()
            elif tensor.ndim == 2 and tensor is not table:
                step = tensor.abs().amax(1, keepdim=True) / 127
                tensor.copy_((tensor / step).round() * step)

    sizes = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "linear_key_head_dim": 32}
    source, tokens = write_model(tmp_path / "model", "qwen3_5", dtype="float32", edit=plant, **sizes), some_tokens(2000)
    plain = ["rotate", "smooth", "gptq", "mix_product", "first_token"]
    bundle = api.build(model=source, context=2048, draft=0, without=plain, out=tmp_path / "bundle").bundle
    with sparkport.load(bundle, "qnn") as npu:
        figure = snr_db(plain_logits(source, tokens)[-200:], npu.logits(tokens, prefill=False)[-200:])
    print(f"FIGURE {figure:.1f} dB")
    assert figure >= 50
