import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkport
from sparkport.models.reference import Reference
from sparkport.models.source import open_checkpoint
from sparkport.runtime.backends import open_backend
from sparkport.runtime.backends.cpu.backend import CpuBackend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.engine.driver import Pass, feeds
from sparkport.runtime.engine.session import Session
from sparkport.runtime.engine.steps import Step
from sparkport.runtime.engine.teacher_forcing import forced_logits
from sparkport.runtime.generate.model import Model
from sparkport.runtime.state.slice_state import SliceState
from sparkport.validate.metrics import snr_db
from tests.bundles import float_bundle
from tests.conftest import SMALL
from tests.tiny import write_checkpoint

TOKENS = np.random.default_rng(0).integers(3, 300, 48).tolist()


@pytest.mark.parametrize("layout", ["ring", "roll", "auto"])
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    architecture=st.sampled_from(["spark", "spark", "llama", "qwen2", "qwen3"]),
    window=st.integers(2, 9),
    chunk=st.integers(2, 13),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    head_dim=st.sampled_from([8, 16, 24]),
    tied=st.booleans(),
)
def test_a_float_bundle_equals_one_reference_pass(
    tmp_path_factory, layout, architecture, window, chunk, kv_heads, group, head_dim, tied
):
    tmp = tmp_path_factory.mktemp("random")
    config = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "head_dim": head_dim}
    config |= {"tie_word_embeddings": tied, "hidden_size": 72} | (
        {"sliding_window": window} if architecture == "spark" else {}
    )
    folder = write_checkpoint(tmp / "model", architecture, seed=window, **config)
    lengths = {1, chunk - 1, chunk, chunk + 1, window - 1, window, window + 1, 3 * window + 1}
    bundle = float_bundle(folder, tmp / "bundle", context=max(lengths), chunk=chunk, cache_layout=layout)
    expected = Reference(open_checkpoint(str(folder))).logits(TOKENS[: max(lengths)])
    model = Model(bundle, CpuBackend())
    for length in lengths:
        for prefill in (True, False):
            assert snr_db(expected[:length], model.logits(TOKENS[:length], prefill=prefill)) >= 90
    forced = forced_logits(bundle, CpuBackend(), [TOKENS[:length] for length in lengths])
    for length, logits in zip(lengths, forced, strict=True):
        assert snr_db(expected[:length], logits) >= 90


@pytest.mark.parametrize("first", [0, 77])
def test_nothing_is_put_before_the_tokens(w8_bundle, checkpoint, first):
    model, tokens = sparkport.load(w8_bundle), [first, *TOKENS[:20]]
    expected, found = Reference(open_checkpoint(checkpoint)).logits(tokens), model.logits(tokens)
    assert found.dtype == np.float32 and min(map(snr_db, expected, found)) >= 25
    assert snr_db(found[:1], model.logits([first])) >= 50 and model.logits([]).shape == (0, 300)
    assert np.array_equal(forced_logits(model.bundle, open_backend("cpu"), [[9, 8], tokens])[1][:16], found[:16])


@pytest.mark.parametrize("layout", ["ring", "roll"])
def test_a_tree_gives_each_path_its_own_logits(make, checkpoint, layout):
    bundle = Bundle(make("build", "--model", checkpoint, "--recipe", "fp32", "--cache-layout", layout, *SMALL))
    session, reference = Session(bundle, open_backend("cpu").engine(bundle)), Reference(open_checkpoint(checkpoint))
    session.extend(prompt := TOKENS[:13])
    session.check([20, 21, 22, 23], [-1, 0, 0, 2])
    found = np.stack([session.row(row) for row in range(4)])
    for row, path in enumerate(([20], [20, 21], [20, 22], [20, 22, 23])):
        assert snr_db(reference.logits([*prompt, *path])[-1], found[row]) >= 90
    session.accept([0, 2, 3])
    assert snr_db(reference.logits([*prompt, 20, 22, 23, 9])[-1:], session.extend([9])) >= 90


@pytest.mark.parametrize(
    ("name", "backend"), [("fp32", "cpu"), ("w8", "cpu"), ("w4", "cpu"), ("w8", "qnn"), ("w4", "qnn")]
)
def test_masked_slots_never_change_the_result(request, name, backend):
    if backend == "qnn":
        request.getfixturevalue("emulator")
    bundle, random = Bundle(request.getfixturevalue(f"{name}_bundle")), np.random.default_rng(0)
    part = bundle.manifest.slices[0]
    with open_backend(backend) as running:
        for role, count in (("decode", 1), ("draft", 3)):
            state, step = SliceState(bundle, part), Step(bundle, bundle.keys[role], 1, count)
            x = bundle.to_graph(part, "embedding", bundle.embed(TOKENS[:count]))[None]
            [clean] = running.run(bundle.graph(part, bundle.keys[role]), [feeds(Pass(state, step, x))])
            for cache in (cache.array for cache in state.states):
                extremes = [-1e6, 1e6] if name == "fp32" else [np.iinfo(cache.dtype).min, np.iinfo(cache.dtype).max]
                cache[:, :, 1:] = random.choice(extremes, cache[:, :, 1:].shape)
            [dirty] = running.run(bundle.graph(part, bundle.keys[role]), [feeds(Pass(state, step, x))])
            assert np.array_equal(clean["hidden"], dirty["hidden"])


@pytest.mark.parametrize(
    ("tokens", "words"),
    [([5] * 49, "49 tokens.* 48"), ([300], "300 is outside"), ([-1], "outside"), ([1.5], "integers")],
)
def test_bad_tokens_are_refused(fp32_bundle, tokens, words):
    with pytest.raises(sparkport.SparkportError, match=words):
        sparkport.load(fp32_bundle).logits(tokens)
